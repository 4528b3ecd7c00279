"""Metrics and samples, to the run's folder, the trackers and the terminal."""

import sys
import textwrap
import time
from collections.abc import Collection, Sequence
from typing import Any

from tqdm import tqdm

from samestep.checkpoint.run_folder import RunFolder, append_line
from samestep.console import say
from samestep.errors import printable
from samestep.training.trackers import Trackers

SECONDS_BETWEEN_LINES = 10


class Reporter:
    """Only the main process has `trackers`, and only it writes."""

    def __init__(
        self, run: RunFolder, trackers: Trackers | None, first_step: int, steps: int, evals: Collection[str]
    ) -> None:
        self._run, self._trackers, self._evals = run, trackers, evals
        self._first_step, self._steps = first_step, steps
        self._began = self._last_line = time.monotonic()
        self._bar = tqdm(
            total=steps,
            initial=first_step,
            bar_format="step {n}/{total} |{bar}| {desc}, {remaining} left",
            disable=not (trackers and sys.stderr.isatty()),
            dynamic_ncols=True,
            leave=False,
        )

    def log(self, line: dict[str, Any], samples: Sequence[tuple[str, str]]) -> None:
        if not self._trackers:
            return
        append_line(self._run.metrics_file, line)
        self._trackers.log(line)
        self._show(line)

        for prompt, reply in samples:
            append_line(self._run.samples_file, {"step": line["step"], "prompt": prompt, "reply": reply})
            say(f"step {line['step']}: sample for {prompt!r}")
            say(textwrap.indent(printable(reply), "  | ", lambda _: True) or "  |")
        if samples:
            self._trackers.log_samples(line["step"], samples)

    def log_unfinished(self, line: dict[str, Any]) -> None:
        """Of a step whose evaluation was stopped. The resumed run evaluates it, and writes its line anew."""
        if self._trackers:
            append_line(self._run.metrics_file, line)

    def close(self) -> None:
        self._bar.close()

    def _show(self, line: dict[str, Any]) -> None:
        step, now = line["step"], time.monotonic()
        if "tokens_per_s" in line and step > self._first_step:
            status = f"loss {_number(line['loss'])}, {line['tokens_per_s']:,.0f} tokens/s"
            self._bar.set_description_str(status, refresh=False)
            self._bar.update(step - self._bar.n)

            due = step in (self._first_step + 1, self._steps) or now - self._last_line > SECONDS_BETWEEN_LINES
            if self._bar.disable and due:
                left = (now - self._began) / (step - self._first_step) * (self._steps - step)
                say(f"step {step}/{self._steps}: {status}, {tqdm.format_interval(left)} left")
                self._last_line = now

        if scores := [key for key in line if key in self._evals or _is_headline(key)]:
            say(f"step {step}: " + ", ".join(f"{key} {_number(line[key])}" for key in scores))


def _is_headline(key: str) -> bool:
    is_task = key.startswith("tasks/") and "_stderr" not in key
    return (
        key.startswith("val_loss")
        or key in ("val_perplexity", "val_bpb", "val_dpo_loss", "val_reward_accuracy", "val_reward_margin")
        or key.endswith("acc_norm")
        or is_task
    )


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}" if value < 100 else f"{value:,.0f}"
