"""Which steps are applied, which checkpoints are healthy, and when a run goes back or is given up.

The guard sees only what all processes have summed, and its memory is part of each checkpoint. So every layout
and every resume decides alike.
"""

import dataclasses
import math
from collections.abc import Iterable
from itertools import pairwise
from statistics import median
from typing import Any

from samestep.config import Recipe
from samestep.config.campaign import PhaseChange, PhaseData
from samestep.console import warn
from samestep.data.phases import Phases
from samestep.errors import TrainingError
from samestep.optim.gradients import LossScale
from samestep.parallel.launch import Launch
from samestep.training.metrics import Outcome
from samestep.training.progress import Baseline, Progress

WINDOW = 64  # steps that give the spread
LEVEL_STEPS = 9  # the last of them give the level
LEAST_STEPS = 12  # with fewer, only a loss that is worse than guessing is a spike

# A spike is this many spreads above the level, and at least this much above it.
SPREADS = 8
LEAST_SHARE, LEAST_LOSS = 0.15, 0.25
LEAST_NORM_RATIO = 16
FAR_SHARE, FAR_LOSS = 0.3, 0.5  # a run that ends further above the level than both has diverged
# So has one whose level is that far up, and so many spreads more.
RISEN_SPREADS, UNVALIDATED_SPREADS = 1, 4

PATIENCE = 10  # a loss that is high for so many steps stays high
ENDING_STEPS = 3  # or for so many, at the run's end
MOST_SKIPPED = 200
FORGIVEN_AFTER = 100  # steps beyond a rollback's cause, after which it no longer counts


class Guard:
    """`saved` is the state of the checkpoint that `progress` came from."""

    def __init__(
        self,
        progress: Progress,
        recipe: Recipe,
        steps: int,
        vocabulary: int,
        launch: Launch,
        saved: dict[str, Any],
    ) -> None:
        self._progress, self._recipe, self._mode = progress, recipe, recipe.guard.spikes
        self._judged_by = recipe.objective.judged_by
        self._guessing, self._warmup = math.log(vocabulary), recipe.schedule.warmup(steps)
        self._scale = LossScale(**saved.get("loss_scale") or {}) if launch.precision == "fp16" else None
        self._phases = {phase.start: phase for phase in recipe.phases}
        self.marks: dict[str, Any] = {}  # for the line of the step that it last judged
        if self._mode == "off":
            progress.guard = Baseline()
        elif saved:
            self.note_checkpoint()

    @property
    def loss_scale(self) -> float:
        return self._scale.value if self._scale else 1.0

    @property
    def is_healthy(self) -> bool:
        """Whether the last step gave no reason to doubt the weights."""
        return not (self._progress.guard.doubted or self._progress.nonfinite_streak or self._has_risen())

    @property
    def is_high(self) -> bool:
        """Whether the loss is finite, but well above where it has been."""
        return bool(self._progress.guard.high or self._has_risen()) and not self._progress.nonfinite_streak

    def state(self) -> dict[str, Any]:
        return {"loss_scale": self._scale and dataclasses.asdict(self._scale)}

    def admits(self, outcome: Outcome) -> bool:
        """Judge the step that follows `progress.step`."""
        progress, scale = self._progress, self._scale
        is_finite = math.isfinite(outcome.loss) and math.isfinite(outcome.grad_norm)
        self.marks = {"loss_scale": scale.value} if scale else {}
        self._scale = scale and scale.after(overflow=not is_finite)

        # In fp16, gradients overflow now and then while the loss scale finds its level.
        if is_finite:
            progress.nonfinite_streak = 0
            self.marks |= {"spike": True} if self._mode != "off" and self._is_spike(outcome) else {}
        elif not (scale and not scale.at_floor and math.isfinite(outcome.loss)):
            progress.nonfinite_streak += 1
            progress.guard.doubted += 1
            progress.guard.unproven_step = None
            warn(f"step {progress.step + 1} has an infinite or NaN loss or gradient, and was not applied.")

        admitted = is_finite and not ("spike" in self.marks and self._mode != "warn")
        self.marks |= {} if admitted else {"skipped": True}
        return admitted

    def note_checkpoint(self) -> None:
        """It holds an update that no loss has been taken after, so only the next step can prove it."""
        if self._mode != "off" and self.is_healthy:
            self._progress.guard.unproven_step = self._progress.step

    def kept_step(self) -> int | None:
        """Of the checkpoint that must not be rotated away."""
        # In the first steps there is no level to be near, so only a plain failure holds up the rotation.
        has_reason = self._progress.step >= LEAST_STEPS or self._mode == "rollback" or not self.is_healthy
        return self._progress.guard.healthy_step if has_reason else None

    def failure(self, *, last: bool) -> str | None:
        """Why the run cannot go on from here as it is, or end here."""
        progress, guard, step = self._progress, self._progress.guard, self._progress.step
        if progress.nonfinite_streak >= (min(2, step) if last else self._recipe.train.max_nonfinite_steps):
            return f"the last {progress.nonfinite_streak} steps, up to step {step}, were not finite"
        if last and progress.line.get("val_loss", 0) is None:
            return f"the validation loss after step {step} is not finite"

        if not (guard.high or self._has_risen()):
            return None
        level, loss = median(guard.losses[-LEVEL_STEPS:]), progress.line.get("loss") or math.inf
        best = min(level, guard.lowest if guard.lowest is not None else level)
        patience = {"rollback": PATIENCE, "skip": MOST_SKIPPED}.get(self._mode, math.inf)
        if guard.high >= patience or (last and loss > _far_above(best) and guard.high >= ENDING_STEPS):
            rise = f"the loss was {best:.4g}, rose at step {step - guard.high + 1}"
            return f"the run has diverged: {rise}, and is {loss:.4g} at step {step}"
        if last and progress.reported and self._ends_risen():
            return f"the run has diverged: the loss was {best:.4g}, and is about {level:.4g} at step {step}"
        return None

    def can_roll_back(self) -> bool:
        guard = self._progress.guard
        has_tries = guard.tries < self._recipe.guard.max_rollbacks
        is_gradual = self.is_high and not guard.high  # then no rows are to blame
        return self._mode == "rollback" and guard.healthy_step is not None and has_tries and not is_gradual

    def rolled_back(self, earlier: Progress, phases: Phases, failure: str) -> Progress:
        """The healthy checkpoint's progress, with the rows that led here passed over.

        Which rows those are does not depend on the checkpoint, which may be that of a stop: the steps from
        there to the first doubted one are taken again as they were.
        """
        now, guard = self._progress, self._progress.guard
        # The update before the first high loss may be what did the harm.
        first = max(now.step - guard.doubted - 1, *(step for step, _ in now.skips), earlier.step)
        rows: dict[int, int] = {}
        for step in range(first, max(now.step, first + 1)):
            phase = phases.at(step)
            since = max(phase.start, first)
            rows[since] = rows.get(since, 0) + phase.recipe.rows_per_step * 2**guard.tries

        earlier.skips = sorted([*now.skips, *map(list, rows.items())])
        earlier.guard.tries, earlier.guard.failed_at = guard.tries + 1, max(now.step, guard.failed_at)
        earlier.guard.healthy_step = earlier.step
        vars(earlier).update(now.times())
        warn(
            f"{failure}. Back to the checkpoint of step {earlier.step}, and from step {first + 1} on, "
            f"{sum(rows.values()):,} rows are passed over."
        )
        return earlier

    def error(self, failure: str) -> TrainingError:
        guard = self._progress.guard
        if not (guard.high or self.is_high):
            return TrainingError(
                f"{failure}. No such step was applied. Lower optim.lr or, in fp16, use bf16; the same "
                "command then resumes from the last checkpoint."
            )
        tried = f", after {guard.tries} rollbacks" if guard.tries else ""
        advice = "No checkpoint is healthy, so lower optim.lr and choose a new run_dir"
        if guard.healthy_step is not None:
            fork = f"fork.run={self._recipe.run_dir} fork.step={guard.healthy_step}"
            advice = f"To go on from the last healthy checkpoint, lower optim.lr in a new run_dir with {fork}"
        return TrainingError(
            f"{failure}{tried}. `samestep inspect --step` shows the rows. {advice}. If they are only harder "
            "than the earlier ones, run again with guard.spikes=off."
        )

    def _is_spike(self, outcome: Outcome) -> bool:
        progress, guard = self._progress, self._progress.guard
        if not progress.step and (validated := progress.line.get(self._judged_by)) is not None:
            # A pretrained model may be ruined before there is a level. One batch alone may be an easy one.
            guard.lowest = max(outcome.loss, validated)
        if progress.step in self._phases and guard.high < ENDING_STEPS:
            self._begin_phase(self._phases[progress.step])

        excess = self._excess(outcome.loss)
        guard.high, guard.doubted = (guard.high + 1) * (excess > 1), (guard.doubted + 1) * (excess > 0.5)
        if not guard.doubted:
            if guard.unproven_step is not None and self._is_near_lowest(outcome.loss):
                guard.healthy_step = guard.unproven_step
            guard.tries *= progress.step < guard.failed_at + FORGIVEN_AFTER
        guard.unproven_step = None

        is_steep = not guard.high and self._is_steep(outcome.grad_norm)
        guard.steep = (guard.steep + 1) * is_steep
        if guard.steep >= PATIENCE:  # with the loss as it was, that is the norm's new level
            guard.norms, guard.steep = [], 0
        if guard.high == 1 and progress.step < min(self._warmup, WINDOW):
            return False  # a young model's loss may leap for one step, and come back by itself
        if guard.high or is_steep:
            self._tell(outcome)
            return True

        guard.losses = [*guard.losses[1 - WINDOW :], outcome.loss]
        guard.norms = [*guard.norms[1 - WINDOW :], outcome.grad_norm]
        if len(guard.losses) >= LEAST_STEPS:
            level = median(guard.losses[-LEVEL_STEPS:])
            guard.lowest = level if guard.lowest is None else min(guard.lowest, level)
        return False

    def _begin_phase(self, phase: PhaseChange) -> None:
        """Another batch has another noise, and other rows have another loss too."""
        guard, lowest = self._progress.guard, None
        if self._has_risen():
            lowest = guard.lowest
        elif phase.data == PhaseData() and len(guard.losses) >= LEAST_STEPS:
            lowest = median(guard.losses)
        guard.forget()
        guard.lowest = lowest

    def _is_near_lowest(self, loss: float) -> bool:
        """With no allowance for noise: to keep too old a checkpoint does little harm."""
        losses, lowest = self._progress.guard.losses, self._progress.guard.lowest
        level = median(losses[-LEVEL_STEPS:] or [loss])
        level = level if len(losses) >= LEAST_STEPS else max(level, loss)
        return lowest is None or level <= _far_above(lowest)

    def _has_risen(self, spreads: float = RISEN_SPREADS) -> bool:
        """Whether the level itself is far up, as when the noise grew with it and hid each spike."""
        losses, lowest = self._progress.guard.losses, self._progress.guard.lowest
        if lowest is None or len(losses) < ENDING_STEPS:
            return False
        return median(losses[-LEVEL_STEPS:]) > _far_above(lowest) + spreads * _spread(losses)

    def _ends_risen(self) -> bool:
        """Harder rows raise the level too, but not the validation loss."""
        validated, best = self._progress.line.get(self._judged_by), self._progress.best_val_loss
        if validated is None or best is None:
            return self._has_risen(UNVALIDATED_SPREADS)
        return self._has_risen() and validated > _far_above(best)

    def _excess(self, loss: float) -> float:
        """How far above the level, where more than 1 is a spike."""
        losses, lowest = self._progress.guard.losses, self._progress.guard.lowest
        if not losses:
            return 0.0
        if len(losses) < LEAST_STEPS or lowest is None:
            level = losses[0]
            return 2.0 * (loss > max(level + 0.5 * abs(level), level + FAR_LOSS, 1.1 * self._guessing))

        level, spread = median(losses[-LEVEL_STEPS:]), SPREADS * _spread(losses)
        sudden = (loss - level) / max(spread, LEAST_SHARE * abs(level), LEAST_LOSS)
        creeping = (loss - lowest) / (spread + max(abs(lowest) / 2, 1.0))  # the level follows a slow rise
        return max(sudden, creeping if creeping > 1 else 0.0)

    def _is_steep(self, norm: float) -> bool:
        """Not in a young model nor just after the warm-up, where a sound run's norm may leap thirtyfold."""
        norms = [math.log(one) for one in self._progress.guard.norms if one > 0]
        settled = max(WINDOW, self._warmup + LEAST_STEPS)
        if len(norms) < LEAST_STEPS or self._progress.step < settled or not norm:
            return False
        margin = max(SPREADS * _spread(norms), math.log(LEAST_NORM_RATIO))
        return math.log(norm) > median(norms[-LEVEL_STEPS:]) + margin

    def _tell(self, outcome: Outcome) -> None:
        guard, step = self._progress.guard, self._progress.step + 1
        if guard.high <= PATIENCE or guard.high % 100 == 0:
            usual = [median(found[-LEVEL_STEPS:] or [math.nan]) for found in (guard.losses, guard.norms)]
            warn(
                f"step {step} is a spike{'' if self._mode == 'warn' else ', and is left out'}: loss "
                f"{outcome.loss:.4g} and gradient norm {outcome.grad_norm:.3g}, after about {usual[0]:.4g} "
                f"and {usual[1]:.3g}."
            )


def _far_above(loss: float) -> float:
    return loss + max(FAR_SHARE * abs(loss), FAR_LOSS)


def _spread(values: Iterable[float]) -> float:
    """The noise's standard deviation, from the changes between steps, which a trend hardly moves."""
    return median(abs(after - before) for before, after in pairwise(values)) / 0.954
