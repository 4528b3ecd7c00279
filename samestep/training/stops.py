"""Reasons to stop: signals, the recipe's limits, `on_step`, a dead launcher, lost data, and failures."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from samestep.config.training import Train
from samestep.console import counted, is_main_process, warn
from samestep.errors import InputError, TrainingError
from samestep.files import NO_ROOM
from samestep.model.device_memory import is_out_of_memory
from samestep.parallel.launcher import Launcher
from samestep.parallel.layout import Layout
from samestep.parallel.world import World

OnStep = Callable[[dict[str, Any]], object]

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class Stopped(Exception):
    """Raised on all processes at the same point. The message names the cause."""


@contextmanager
def stopping_without_data() -> Iterator[None]:
    """Around reading on which the processes agree. The weights are sound, and a cache can be made again."""
    try:
        yield
    except InputError as error:
        warn(str(error))
        raise Stopped("unreadable data") from None


@contextmanager
def explaining(layout: Layout | None = None) -> Iterator[None]:
    """`layout` is the one that is taking steps, once there is one."""
    try:
        yield
    except TrainingError:
        raise
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(_out_of_memory(layout.batching.rows if layout else None)) from None
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise TrainingError(f"{error}. Make room, and the same command resumes the run.") from None


class Stops:
    """While this is entered, a signal only sets a flag, however often it arrives."""

    def __init__(self, launcher: Launcher | None, began: float, settings: Train) -> None:
        self.trouble: Callable[[], bool] = lambda: False  # in work that goes on beside training
        self.signalled: str | None = None
        self.checks = 0
        self._launcher = launcher
        self._deadline = settings.stop_after_minutes and began + 60 * settings.stop_after_minutes
        self._last_step, self._asked = settings.stop_at_step, False
        self._replaced: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            heeded = [number for number in SIGNALS if not (under_nohup and number == signal.SIGHUP)]
            self._replaced = {number: signal.signal(number, self._note) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def check(self, world: World) -> None:
        """Raise `Stopped` if any process has a reason to. All processes call this together."""
        reason = self._reason()
        self.checks += 1
        if world.total(reason is not None)[0]:
            raise Stopped(next(found for found in world.gather(reason) if found))

    def check_length(self, step: int) -> None:
        if self._last_step is not None and step >= self._last_step:
            raise Stopped("train.stop_at_step")

    def ask(self, on_step: OnStep | None, line: dict[str, Any]) -> None:
        """Only true stops the run, not a number such as `write` returns."""
        if on_step and is_main_process():
            answer: Any = on_step(dict(line))
            self._asked |= (answer.item() if hasattr(answer, "item") else answer) is True

    def _note(self, number: int, _: object) -> None:
        self.signalled = signal.Signals(number).name
        if number == signal.SIGHUP:
            _mute_closed_streams()

    def _reason(self) -> str | None:
        if self.signalled:
            return self.signalled
        if self._asked:
            return "on_step"
        if self._deadline and time.monotonic() > self._deadline:
            return "train.stop_after_minutes"
        if self._launcher and self._launcher.is_gone:
            return "the launcher's end"
        return "a failed checkpoint" if self.trouble() else None


def _out_of_memory(rows: int | None) -> str:
    when = f"with {counted(rows, 'row')} at a time" if rows else "before the first step"
    smaller = f"train.micro_batch_size={(rows + 1) // 2} or " if rows and rows > 1 else ""
    return (
        f"out of memory {when}. Set {smaller}train.activation_checkpointing=true, or shard with ZeRO or FSDP "
        "over more devices; the step stays the same. `samestep plan` shows what takes the memory."
    )


def _mute_closed_streams() -> None:
    """A message to a terminal that is gone would raise, and end the run before it is saved."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, _ in streams.poll(0):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
