"""Ending a run in which no process makes progress, so that a scheduler can start it again.

Each process has a thread that looks at where its work stands. The threads speak through files in the run's
folder, since a collective is just what a frozen process would block.
"""

import json
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from samestep.errors import printable
from samestep.parallel.world import World

Stack = list[tuple[str, str, int]]  # each frame's file, function and instruction, the innermost first

LOOKS = 10  # at least, within the time allowed
MOST_SECONDS_BETWEEN_LOOKS = 30.0
_SLOW_CALLS = 30  # a compiler's, or the caller's own evaluation, may take this many times as long
_PACKAGE = str(Path(__file__).parents[1])
_COMPILERS = (
    "torch/_inductor/compile",
    "torch/_inductor/codecache",
    "torch/utils/cpp_extension",
    "filelock/",
)
_WAITING = ("torch/distributed/", "torch/autograd/", "torch/nn/parallel/", "deepspeed/", "samestep/parallel/")


class Watchdog:
    """Watches the thread that enters it. `on_hang` gets the finding, just before the process exits.

    `beats` counts the turns of loops, which may be at the same line at every look.
    """

    def __init__(
        self,
        folder: Path,
        minutes: float | None,
        world: World,
        beats: Callable[[], int],
        on_hang: Callable[[str], None],
    ) -> None:
        self._folder, self._minutes, self._beats, self._on_hang = folder, minutes, beats, on_hang
        self._rank, self._size = world.rank, world.size
        self._pause = min(60 * (minutes or 1) / LOOKS, MOST_SECONDS_BETWEEN_LOOKS)
        self._done = threading.Event()

    def __enter__(self) -> Self:
        self._watched = threading.get_ident()
        self._thread = threading.Thread(target=self._watch, name="samestep-watchdog", daemon=True)
        if self._minutes:
            self._file(self._rank).unlink(missing_ok=True)  # of a start that hung
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._minutes:
            self._thread.join()
            with suppress(OSError):
                self._file(self._rank).unlink()
            with suppress(OSError):
                self._folder.rmdir()

    def _watch(self) -> None:
        # Time is counted in looks, so that it stands still while a laptop sleeps or the job is suspended.
        allowed = 60 * (self._minutes or 0) / self._pause
        reports: dict[int, dict[str, Any]] = {}
        unheard, place, still, idle = dict.fromkeys(range(self._size), 0), None, 0, 0

        while not self._done.wait(self._pause):
            stack, before, earlier = self._stack(), place, reports
            place = self._beats(), stack, [self._stack(thread) for thread in _helpers()]
            still = (still + 1) * (place == before)
            is_moving = still <= allowed * _patience(stack)

            mine = earlier.get(self._rank, {"looks": 0, "moves": 0})
            mine = {"looks": mine["looks"] + 1, "moves": mine["moves"] + is_moving, "hung": False}
            mine["waiting"] = any(part in stack[0][0] for part in _WAITING)
            self._publish(mine)

            reports = (earlier if is_moving else self._read()) | {self._rank: mine}
            changed = [
                {rank for rank in reports if reports[rank][key] != earlier.get(rank, {}).get(key)}
                for key in ("looks", "moves")
            ]
            unheard = {rank: 0 if is_moving or rank in changed[0] else n + 1 for rank, n in unheard.items()}
            idle = 0 if changed[1] else idle + 1
            if idle >= allowed or any(reports[rank]["hung"] for rank in changed[0] & earlier.keys()):
                self._publish(mine | {"looks": mine["looks"] + 1, "hung": True})
                self._end(
                    [
                        r
                        for r, n in unheard.items()
                        if n >= LOOKS // 2 or not reports.get(r, {}).get("waiting")
                    ]
                )

    def _end(self, silent: list[int]) -> None:
        who = f"Silent: process {', '.join(map(str, silent))}" if silent else "All wait for each other"
        finding = f"no progress for {self._minutes:g} minutes (guard.hang_minutes). {who}, of {self._size}."
        stack = "".join(traceback.format_stack(sys._current_frames()[self._watched]))
        # Past the streams' locks, which the frozen thread may hold.
        os.write(2, printable(f"error: {finding} Process {self._rank} is at:\n{stack}").encode())

        threading.Thread(
            target=self._on_hang, args=[finding], daemon=True
        ).start()  # the disk may be what hangs
        time.sleep(max(3 * self._pause * (self._size > 1), 1))  # the others print their stacks meanwhile
        os._exit(1)

    def _stack(self, thread: int | None = None) -> Stack:
        frame = sys._current_frames().get(thread or self._watched)
        frames = [found for found, _ in traceback.walk_stack(frame)] if frame else []
        return [(found.f_code.co_filename, found.f_code.co_name, found.f_lasti) for found in frames]

    def _publish(self, report: dict[str, Any]) -> None:
        if self._size > 1:
            with suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                (draft := self._file(self._rank).with_suffix(".draft")).write_text(json.dumps(report))
                draft.replace(self._file(self._rank))

    def _read(self) -> dict[int, dict[str, Any]]:
        reports = {}
        for rank in range(self._size):
            with suppress(OSError, ValueError):
                reports[rank] = json.loads(self._file(rank).read_bytes())
        return reports

    def _file(self, rank: int) -> Path:
        return self._folder / f"{rank}.json"


def _helpers() -> list[int | None]:
    """The threads that the watched one may be waiting for."""
    return [thread.ident for thread in threading.enumerate() if thread.name.startswith("samestep-checkpoint")]


def _patience(stack: Stack) -> float:
    """For how many more times the time allowed one call may rightly stand still."""
    if any(
        file.endswith(("/bdb.py", "checkpoint/mirror.py")) for file, _, _ in stack
    ):  # a debugger, a download
        return math.inf
    innermost = next((function for file, function, _ in stack if file.startswith(_PACKAGE)), None)
    compiles = any(part in file for file, _, _ in stack for part in _COMPILERS)
    return _SLOW_CALLS if compiles or innermost == "own_scores" else 0
