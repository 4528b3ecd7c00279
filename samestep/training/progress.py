"""Where a run stands: all that a checkpoint holds besides tensors and the recipe."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    step: int = 0  # also the position in the data, and in the schedule
    updates: int = 0  # Adam's count: the steps that were applied
    tokens: int = 0
    nonfinite_streak: int = 0

    # Seconds, over all starts.
    train_time: float = 0.0
    eval_time: float = 0.0
    data_wait_time: float = 0.0

    line: dict[str, Any] = field(default_factory=lambda: {"step": 0, "tokens": 0})  # this step's metrics
    reported: bool = False  # False until this step's evaluation and samples are done and written

    best_val_loss: float | None = None
    best_step: int | None = None
