"""The `wandb` and `hub` sections: the services that a run reports to."""

import os
from typing import Annotated, Literal

from pydantic import Field

from samestep.config.section import OneOrMore, Positive, Section, Whole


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


class Hub(Section):
    """The Hugging Face Hub. Nothing is sent unless `repo_id` is set."""

    repo_id: str | None = None
    """The model repository to push checkpoints and the final model to."""
    private: bool = True
    """Whether a new repository is private. One that exists keeps its visibility."""
    checkpoints: bool = True
    """Push checkpoints, each to a branch named after it; if false, only the final model, to `main`."""
    every: Whole = 0
    """Steps between pushed checkpoints, best a multiple of `checkpoint.every`; 0 pushes each one."""
    keep: Whole = 0
    """How many of this run's newest checkpoints stay on the Hub; 0 keeps all. Older ones go for good."""
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Of the weights that are pushed, the final model's too. The run's own files stay fp32."""
