"""Which steps are applied, and when a run is given up."""

import dataclasses
import math
from typing import Any

from samestep.config.training import Train
from samestep.console import warn
from samestep.errors import TrainingError
from samestep.optim.gradients import LossScale
from samestep.training.metrics import Outcome, Progress


class Guard:
    """It sees only what all processes have summed, so all decide alike. `saved` is a checkpoint's state."""

    def __init__(self, progress: Progress, settings: Train, precision: str, saved: dict[str, Any]) -> None:
        self._progress, self._most_nonfinite = progress, settings.max_nonfinite_steps
        self._scale = LossScale(**saved.get("loss_scale") or {}) if precision == "fp16" else None
        self.marks: dict[str, Any] = {}  # for the line of the step that it last judged

    @property
    def loss_scale(self) -> float:
        return self._scale.value if self._scale else 1.0

    def state(self) -> dict[str, Any]:
        return {"loss_scale": self._scale and dataclasses.asdict(self._scale)}

    def admits(self, outcome: Outcome) -> bool:
        progress, scale = self._progress, self._scale
        is_finite = math.isfinite(outcome.loss) and math.isfinite(outcome.grad_norm)
        self.marks = ({"loss_scale": scale.value} if scale else {}) | ({} if is_finite else {"skipped": True})
        self._scale = scale and scale.after(overflow=not is_finite)

        # In fp16, gradients overflow now and then while the loss scale finds its level.
        if is_finite:
            progress.nonfinite_streak = 0
        elif not (scale and not scale.at_floor and math.isfinite(outcome.loss)):
            progress.nonfinite_streak += 1
            warn(f"step {progress.step + 1} has an infinite or NaN loss or gradient, and was not applied.")
        return is_finite

    def gives_up(self, *, last: bool) -> bool:
        return self._progress.nonfinite_streak >= (
            min(2, self._progress.step) if last else self._most_nonfinite
        )

    def require_healthy(self, *, last: bool) -> None:
        progress = self._progress
        if self.gives_up(last=last):
            finding = (
                f"the last {progress.nonfinite_streak} steps, up to step {progress.step}, were not finite"
            )
        elif last and progress.line.get("val_loss", 0) is None:
            finding = f"the validation loss after step {progress.step} is not finite"
        else:
            return
        raise TrainingError(
            f"{finding}. No such step was applied. Lower optim.lr or, in fp16, use bf16; the same command "
            "then resumes from the last checkpoint."
        )
