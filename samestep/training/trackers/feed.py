"""The thread between the training loop and one tracker."""

import json
import threading
import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any, ClassVar, NamedTuple, Protocol

from samestep.checkpoint.run_folder import RunFolder
from samestep.console import warn
from samestep.errors import first_line
from samestep.files import write_json

NO_STEP = -1
# Trackers buffer for some seconds, so a step counts as written only once it is this old.
SETTLE_SECONDS = 60.0


class SampleRow(NamedTuple):
    step: int
    prompt: str
    reply: str


class Sink(Protocol):
    """A tracker. Its methods may block or raise; all but `release` run on the feed's thread."""

    name: ClassVar[str]
    folder: Path
    destination: str  # steps written for another destination do not count
    patience: float  # seconds to wait for `finish`

    def start(self, written: int) -> int:
        """Open it, given the last step that its folder holds. Return the last step it needs no more."""

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def log_samples(self, step: int, new: Sequence[SampleRow], earlier: Sequence[SampleRow]) -> None: ...

    def finish(self, *, failed: bool) -> None: ...

    def release(self) -> None:
        """End whatever is left of it, even while another method is stuck."""


class _Update(NamedTuple):
    step: int
    line: dict[str, Any] | None = None
    samples: Sequence[SampleRow] = ()


class Feed:
    """Gives a sink the steps that it lacks, then each new one."""

    def __init__(self, sink: Sink, run: RunFolder) -> None:
        self._sink = sink
        self._progress_file = sink.folder / "progress.json"
        self._updates: SimpleQueue[_Update | None] = SimpleQueue()
        self._run_failed = self._abandoned = False

        # Read here, since the loop appends to these files as soon as this returns.
        self._thread = threading.Thread(target=self._work, args=[_history(run)], name=sink.name, daemon=True)
        self._thread.start()

    def log(self, line: dict[str, Any]) -> None:
        self._put(_Update(line["step"], dict(line)))

    def log_samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        self._put(_Update(step, samples=[SampleRow(step, prompt, reply) for prompt, reply in samples]))

    def close(self, *, failed: bool) -> None:
        self._run_failed = failed
        self._put(None)
        try:
            self._thread.join(self._sink.patience)
            if self._thread.is_alive():
                self._abandon("no answer")
        finally:
            self._sink.release()

    def _put(self, update: _Update | None) -> None:
        if self._thread.is_alive():
            self._updates.put(update)

    def _work(self, history: list[_Update]) -> None:
        try:
            self._follow(history)
        except Exception as error:
            self._abandon(first_line(error))

    def _abandon(self, reason: str) -> None:
        if not self._abandoned:
            self._abandoned = True
            warn(
                f"{self._sink.name} stopped recording: {reason.rstrip('.')}. The run folder keeps every "
                "step, and a resumed run sends those that are missing."
            )

    def _follow(self, history: list[_Update]) -> None:
        last_trained = history[-1].step if history else NO_STEP
        step = min(self._sink.start(min(self._read_progress(), last_trained)), last_trained)
        self._write_progress(step)

        samples = [row for update in history if update.step <= step for row in update.samples]
        settling, since = step, time.monotonic()
        missing = iter([update for update in history if update.step > step])
        history.clear()  # a long run's is large
        for update in chain(missing, iter(self._updates.get, None)):
            if update.line:
                step = update.step
                self._sink.log(step, {key: value for key, value in update.line.items() if value is not None})
            if update.samples:
                self._sink.log_samples(update.step, update.samples, samples)
                samples += update.samples

            if time.monotonic() - since > SETTLE_SECONDS:
                self._write_progress(settling)
                settling, since = step - 1, time.monotonic()  # the newest step may still gain samples

        self._sink.finish(failed=self._run_failed)
        self._write_progress(step)

    def _read_progress(self) -> int:
        try:
            progress = json.loads(self._progress_file.read_bytes())
            return int(progress["step"]) if progress["destination"] == self._sink.destination else NO_STEP
        except (OSError, ValueError, KeyError, TypeError):
            return NO_STEP

    def _write_progress(self, step: int) -> None:
        if not self._abandoned:
            write_json(self._progress_file, {"destination": self._sink.destination, "step": step})


def _history(run: RunFolder) -> list[_Update]:
    samples: dict[int, list[SampleRow]] = {}
    for row in run.samples():
        samples.setdefault(row["step"], []).append(SampleRow(row["step"], row["prompt"], row["reply"]))
    return [_Update(line["step"], line, samples.get(line["step"], ())) for line in run.metrics()]
