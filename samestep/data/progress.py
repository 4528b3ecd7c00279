"""Progress of work on data: one line redrawn on a terminal, and a plain line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_QUIET_SECONDS = 1
_SECONDS_BETWEEN_LINES = 20


@contextmanager
def progress(title: str, *, shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Yield a function that takes the state of the work. Quick work shows nothing."""
    terminal = sys.stderr.isatty()
    due = time.monotonic() + _QUIET_SECONDS

    def report(state: str) -> None:
        nonlocal due
        if terminal:
            line.set_description_str(f"{title}: {state}", refresh=False)
            line.update()
        elif shown and time.monotonic() >= due:
            print(f"{title}: {state}", file=sys.stderr, flush=True)
            due = time.monotonic() + _SECONDS_BETWEEN_LINES

    hidden = not (terminal and shown)
    with tqdm(bar_format="{desc} [{elapsed}]", delay=_QUIET_SECONDS, leave=False, disable=hidden) as line:
        yield report
