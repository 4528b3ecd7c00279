"""The `wandb` section."""

from samestep.config.section import Section


class Wandb(Section):
    """Weights & Biases. Nothing is sent unless `project` is set."""

    project: str | None = None
    """The project to log to."""
