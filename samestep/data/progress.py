"""Progress of work on data: when to save it, and how to show it."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from samestep.errors import printable

_QUIET_SECONDS = 1
_SECONDS_BETWEEN_LINES = 20
SECONDS_BETWEEN_SAVES = 1.0


class Pace:
    """When to save or count progress. The interval grows to keep that to a twentieth of the time."""

    def __init__(self) -> None:
        self._due = time.monotonic() + SECONDS_BETWEEN_SAVES

    def when_due(self, work: Callable[[], None]) -> None:
        if (now := time.monotonic()) >= self._due:
            work()
            self._due = now + SECONDS_BETWEEN_SAVES * max(1, 20 * (time.monotonic() - now))


@contextmanager
def progress(title: str, *, shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Yield a function that takes the state of the work. Quick work shows nothing.

    A terminal has one line redrawn, and a log gets a plain line now and then.
    """
    terminal = sys.stderr.isatty()
    due = time.monotonic() + _QUIET_SECONDS

    def report(state: str) -> None:
        nonlocal due
        text = printable(f"{title}: {state}")
        if terminal:
            line.set_description_str(text, refresh=False)
            line.update()
        elif shown and time.monotonic() >= due:
            print(text, file=sys.stderr, flush=True)
            due = time.monotonic() + _SECONDS_BETWEEN_LINES

    hidden = not (terminal and shown)
    with tqdm(bar_format="{desc} [{elapsed}]", delay=_QUIET_SECONDS, leave=False, disable=hidden) as line:
        yield report
