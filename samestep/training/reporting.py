"""What follows each step: its metrics, and any evaluation and samples that are due."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from samestep.checkpoint.journal import append_line
from samestep.checkpoint.run_folder import RunFolder
from samestep.console import warn
from samestep.errors import TrainingError
from samestep.model.anatomy import aux_loss_weight
from samestep.model.flops import peak_tokens_per_s
from samestep.model.scorer import Scorer
from samestep.parallel.layout import Layout, Outcome
from samestep.training.batches import StepBatches
from samestep.training.display import Display
from samestep.training.job import Job
from samestep.training.memory import GIB, peak_bytes
from samestep.training.progress import Progress
from samestep.training.stops import Stopped, stopping_without_data
from samestep.training.trackers import Trackers


class Reporter:
    """All processes make the same calls, and the main one, which has the `trackers`, writes."""

    def __init__(
        self,
        job: Job,
        layout: Layout,
        scorer: Scorer,
        run: RunFolder,
        progress: Progress,
        trackers: Trackers | None,
    ) -> None:
        self._job, self._layout, self._scorer, self._run = job, layout, scorer, run
        self._progress = progress
        self._trackers = trackers
        self._display = Display(progress.step, job.steps)
        self._scale = layout.loss_scale  # of the step to come
        self._peak_rate = peak_tokens_per_s(
            job.spec.meta_model, job.recipe.data.seq_len, layout.world.device, job.launch.dtype
        )

    def count(self, batches: StepBatches, outcome: Outcome, rate_factor: float, seconds: float) -> None:
        """Move the run on by the step just taken, and begin its line of metrics."""
        progress, job, scale = self._progress, self._job, self._scale
        self._scale = self._layout.loss_scale
        progress.step += 1
        progress.updates += outcome.applied
        progress.tokens += batches.inputs
        progress.train_time += seconds
        progress.data_wait_time += batches.waited

        trained, rate = max(batches.trained, 1), batches.inputs / seconds
        line = {
            "step": progress.step,
            "tokens": progress.tokens,
            "loss": outcome.loss_sum / trained,
            "grad_norm": outcome.grad_norm,
            "lr": job.recipe.optim.lr * rate_factor,
            "tokens_per_s": rate,
            "tokens_per_s_per_device": rate / job.launch.processes,
            "epoch": job.epochs_after(progress.step),
            "peak_memory_gib": peak_bytes(self._layout.world.device) / GIB,
            "aux_loss": outcome.aux_loss_sum / trained if aux_loss_weight(job.spec.config) else None,
            "loss_scale": scale and scale.value,
            "mfu": self._peak_rate and rate / job.launch.processes / self._peak_rate,
            "skipped": None if outcome.applied else True,
        }
        progress.line = _finite({key: value for key, value in line.items() if value is not None})
        progress.reported = False

        # In fp16, gradients overflow now and then while the loss scale finds its level.
        if outcome.applied:
            progress.nonfinite_streak = 0
        elif not (scale and not scale.at_floor and math.isfinite(outcome.loss_sum)):
            progress.nonfinite_streak += 1
            warn(f"step {progress.step} has an infinite or NaN loss or gradient, and was not applied.")

    def report(self) -> None:
        """Evaluate and sample if due, and write the step's line. Ends a run whose steps keep failing."""
        progress, recipe = self._progress, self._job.recipe
        step, last = progress.step, progress.step == self._job.steps
        if progress.nonfinite_streak >= (min(2, step) if last else recipe.train.max_nonfinite_steps):
            self._write(progress.line, [])
            raise _diverged(f"the last {progress.nonfinite_streak} steps, up to step {step}, were not finite")

        sample_every = recipe.eval.every if recipe.samples.every is None else recipe.samples.every
        scores, samples = {}, []
        with self._evaluating():
            if last or step == 0 or _divides(recipe.eval.every, step):
                scores = _finite(self._job.evaluator.scores(self._scorer, self._layout.batching.rows))
            broken = scores.get("val_loss", 0) is None or progress.nonfinite_streak
            if (last or (step > 0 and _divides(sample_every, step))) and not broken:
                samples = self._job.evaluator.samples(self._scorer, step)

        self._write(progress.line | scores, samples)
        if last and scores.get("val_loss", 0) is None:
            raise _diverged(f"the validation loss after step {step} is not finite")
        if (loss := scores.get("val_loss")) is not None and (
            progress.best_val_loss is None or loss < progress.best_val_loss
        ):
            progress.best_val_loss, progress.best_step = loss, step

    def close(self) -> None:
        self._display.close()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with stopping_without_data():
                yield
        except Stopped:
            # The step stays unreported, so the resumed run evaluates it and writes its line anew.
            if self._trackers:
                append_line(self._run.metrics_file, self._progress.line | self._times())
            raise
        finally:
            self._progress.eval_time += time.perf_counter() - began

    def _times(self) -> dict[str, float]:
        return {key: getattr(self._progress, key) for key in ("train_time", "eval_time", "data_wait_time")}

    def _write(self, line: dict[str, Any], samples: Sequence[tuple[str, str]]) -> None:
        line = self._progress.line = line | self._times()
        self._progress.reported = True
        if not self._trackers:
            return

        append_line(self._run.metrics_file, line)
        self._trackers.log(line)
        self._display.step(line)
        if samples:
            for prompt, reply in samples:
                append_line(self._run.samples_file, {"step": line["step"], "prompt": prompt, "reply": reply})
            self._trackers.log_samples(line["step"], samples)
            self._display.samples(line["step"], samples)


def _divides(every: int, step: int) -> bool:
    return every > 0 and step % every == 0


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity or NaN."""
    return {key: value if math.isfinite(value) else None for key, value in values.items()}


def _diverged(finding: str) -> TrainingError:
    return TrainingError(
        f"{finding}. No such step was applied. Lower optim.lr or, in fp16, use bf16; the same command then "
        "resumes from the last checkpoint."
    )
