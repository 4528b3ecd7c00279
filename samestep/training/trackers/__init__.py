"""Copies of a run's metrics and samples, for W&B and TensorBoard. Used on the main process only.

The run folder is the record; a tracker follows it from a thread of its own, and catches up on what it
missed. So a tracker that is slow, broken or turned on late costs neither a step nor a number.
"""

from collections.abc import Sequence
from typing import Any

from samestep.checkpoint.run_folder import RunFolder
from samestep.config import Recipe
from samestep.console import warn
from samestep.errors import first_line
from samestep.training.trackers.feed import Feed
from samestep.training.trackers.tensorboard_sink import TensorBoardSink, check_tensorboard
from samestep.training.trackers.wandb_sink import WandbSink, check_wandb, wandb_is_on


def check_trackers(recipe: Recipe) -> None:
    """Refuse a missing login or extra. It never prompts, and contacts no host."""
    if wandb_is_on(recipe.wandb):
        check_wandb(recipe.wandb)
    if recipe.tensorboard:
        check_tensorboard()


class Trackers:
    """Every tracker that the recipe turns on. No method raises, and only `close` waits.

    Make it once `run.json` is written and the metrics are cut back to the step that the run resumes from.
    Accelerate's trackers need its state, so an `Accelerator` must exist from then until `close`.
    """

    def __init__(self, recipe: Recipe, run: RunFolder) -> None:
        self._feeds: list[Feed] = []
        sinks: dict[type[WandbSink | TensorBoardSink], bool] = {
            WandbSink: wandb_is_on(recipe.wandb),
            TensorBoardSink: recipe.tensorboard,
        }
        for sink, wanted in sinks.items():
            try:
                if wanted:
                    self._feeds.append(Feed(sink(recipe, run), run))
            except Exception as error:
                warn(f"{sink.name} did not start: {first_line(error)}. Training goes on without it.")

    def log(self, line: dict[str, Any]) -> None:
        """Record a step's whole line of metrics."""
        for feed in self._feeds:
            feed.log(line)

    def log_samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        """Record a step's prompts and replies, just before or after its metrics."""
        for feed in self._feeds:
            feed.log_samples(step, samples)

    def close(self, *, failed: bool = False) -> None:
        """Write what is pending, within a time limit, and end the trackers' threads and processes."""
        while self._feeds:
            self._feeds.pop().close(failed=failed)
