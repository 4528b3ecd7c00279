"""The `wandb` section, and what a sweep's agent adds to it."""

import os
from typing import Annotated, Literal

from pydantic import Field

from samestep.config.section import OneOrMore, Positive, Section


class Wandb(Section):
    """Weights & Biases. Nothing is sent unless `project` is set, or a sweep's agent started the run."""

    project: str | None = None
    """The project to log to."""
    entity: str | None = None
    """The team or user that owns the project; your default one if unset."""
    name: str | None = None
    """The run's name; `WANDB_NAME` or the name of its folder if unset."""
    group: str | None = None
    """A group to show the run in, beside related ones."""
    tags: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Labels to find the run by."""
    notes: str | None = None
    """A description of the run."""
    mode: Literal["online", "offline", "disabled"] = "online"
    """`offline` needs no login and keeps the records for `wandb sync`. `online` yields to `WANDB_MODE`."""
    timeout: Positive = 60.0
    """Seconds to try to reach W&B before logging offline, and to wait for the last uploads at the end."""


def sweep_trial() -> str | None:
    """Under a W&B agent, a relative path that is this trial's alone."""
    sweep, run = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
    return f"sweep-{sweep}/{run}" if sweep and run else None
