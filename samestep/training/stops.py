"""Reasons to stop: signals, the wall-time limit, a launcher that has died, and data that is gone."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from samestep.console import warn
from samestep.errors import InputError
from samestep.parallel.launcher import Launcher
from samestep.parallel.world import World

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


class Stops:
    """While this is entered, a signal only sets a flag, however often it arrives."""

    def __init__(self, launcher: Launcher | None, deadline: float | None) -> None:
        self.trouble: Callable[[], bool] = lambda: False  # in work that goes on beside training
        self.signalled: str | None = None
        self._launcher = launcher
        self._deadline = deadline  # on `time.monotonic`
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
        if world.total(reason is not None)[0]:
            raise Stopped(next(found for found in world.gather(reason) if found))

    def _note(self, number: int, _: object) -> None:
        self.signalled = signal.Signals(number).name
        if number == signal.SIGHUP:
            _mute_closed_streams()

    def _reason(self) -> str | None:
        if self.signalled:
            return self.signalled
        if self._deadline and time.monotonic() > self._deadline:
            return "train.stop_after_minutes"
        if self._launcher and self._launcher.is_gone:
            return "the launcher's end"
        return "a failed checkpoint" if self.trouble() else None


def _mute_closed_streams() -> None:
    """A message to a terminal that is gone would raise, and end the run before it is saved."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, select.POLLHUP | select.POLLERR)
    for descriptor, _ in streams.poll(0):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
