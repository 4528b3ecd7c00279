"""The `wandb` and `hub` sections."""

from samestep.config.section import Section


class Wandb(Section):
    """Weights & Biases. Nothing is sent unless `project` is set."""

    project: str | None = None
    """The project to log to."""


class Hub(Section):
    """The Hugging Face Hub. Nothing is sent unless `repo_id` is set."""

    repo_id: str | None = None
    """The model repository to push checkpoints and the final model to."""
    private: bool = True
    """Whether a new repository is private."""
