"""The `hub` section."""

from samestep.config.section import Section


class Hub(Section):
    """The Hugging Face Hub. Nothing is sent unless `repo_id` is set."""

    repo_id: str | None = None
    """The model repository to push checkpoints and the final model to."""
    private: bool = True
    """Whether a new repository is private. One that exists keeps its visibility."""
    checkpoints: bool = True
    """Push each checkpoint to a branch named after it; if false, only the final model, to `main`."""
