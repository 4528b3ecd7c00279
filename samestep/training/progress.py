"""Where a run stands: all that a checkpoint holds besides tensors and the recipe."""

import copy
from dataclasses import dataclass, field
from typing import Any, Self

from samestep.config import Recipe

TIMES = ("train_time", "eval_time", "data_wait_time")


@dataclass
class Baseline:
    """What the guard remembers."""

    # Of recent steps that were no spikes.
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    lowest: float | None = None  # that the level of the loss has been

    # Steps in a row whose loss was a spike, was not near the level, or whose norm alone was a spike.
    high: int = 0
    doubted: int = 0
    steep: int = 0

    # Of checkpoints.
    healthy_step: int | None = None
    unproven_step: int | None = None

    tries: int = 0  # rollbacks from about `failed_at`
    failed_at: int = 0

    def forget(self) -> None:
        self.losses, self.norms, self.lowest, self.high = [], [], None, 0


@dataclass
class Progress:
    """All that a checkpoint holds besides tensors and the recipe."""

    step: int = 0  # also the position in the data, and in the schedule
    updates: int = 0  # the steps that were applied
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

    guard: Baseline = field(default_factory=Baseline)
    skips: list[list[int]] = field(default_factory=list)  # a step, and the rows passed over before its first

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        stored = copy.deepcopy(stored)
        return cls(guard=Baseline(**stored.pop("guard", {})), **stored)

    def advance(self, updates: int, tokens: int, seconds: float, waited: float) -> None:
        self.step, self.updates, self.reported = self.step + 1, updates, False
        self.tokens += tokens
        self.train_time += seconds
        self.data_wait_time += waited

    def report(self, scores: dict[str, Any], judged_by: str = "val_loss") -> None:
        self.line, self.reported = self.line | scores | self.times(), True
        loss = scores.get(judged_by)
        if loss is not None and (self.best_val_loss is None or loss < self.best_val_loss):
            self.best_val_loss, self.best_step = loss, self.step

    def has_stalled(self, recipe: Recipe) -> bool:
        """Whether this step's evaluation is the last that `train.early_stopping` waits for."""
        patience = recipe.train.early_stopping
        if not patience or self.best_step is None or recipe.objective.judged_by not in self.line:
            return False
        return self.step - self.best_step >= patience * recipe.eval.every

    def times(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in TIMES}
