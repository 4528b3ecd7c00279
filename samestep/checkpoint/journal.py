"""Files of one JSON line for each step or sample, which a crash may leave with half a line."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Line = dict[str, Any]


def read_lines(path: Path) -> Iterator[Line]:
    """The whole lines of a file that may be absent, or still growing."""
    return (line for line, _ in _lines_and_ends(path))


def append_line(path: Path, line: Line) -> None:
    """JSON has no infinity or NaN, so those become null."""
    plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in line.items()}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(plain) + "\n")


def cut_after(path: Path, step: int) -> Line | None:
    """Drop what follows `step`, leaving the rest byte for byte. Returns the last line kept."""
    last, size = None, 0
    for line, end in _lines_and_ends(path):
        if line["step"] > step:
            break
        last, size = line, end
    if path.exists():
        os.truncate(path, size)
    return last


def _lines_and_ends(path: Path) -> Iterator[tuple[Line, int]]:
    if not path.exists():
        return
    end = 0
    with path.open("rb") as file:
        for text in file:
            end += len(text)
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if text.endswith(b"\n") and isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line, end
