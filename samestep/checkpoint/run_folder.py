"""The run folder, as any command reads it.

Its metrics and samples are files of one JSON line each, which a crash may leave with half a line.
"""

import json
import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from samestep.config import Recipe, load_recipe
from samestep.errors import InputError
from samestep.files import PathLike, is_url, user_path

FORMAT_VERSION = 1

_KINDS = {
    **dict.fromkeys(["recipe", "identity", "versions"], dict),
    **dict.fromkeys(["run_id", "status"], str),
    **dict.fromkeys(["steps", "parameters"], int),
    "data_notes": list,
}

Line = dict[str, Any]


class _RunRecord(dict[str, Any]):
    """Each command needs other keys, so one that is missing is refused only when it is asked for."""

    def __init__(self, values: dict[str, Any], name: str) -> None:
        super().__init__(values)
        self._name = name

    def __missing__(self, key: str) -> NoReturn:
        raise InputError(f"{self._name}: damaged, with no `{key}`.")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples_file(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def plot(self) -> Path:
        return self.path / "loss.png"

    def record(self) -> dict[str, Any]:
        """The contents of `run.json`."""
        try:
            return parse_record(self.record_file.read_bytes(), str(self.record_file))
        except OSError as error:
            raise InputError(f"{self.record_file}: {error.strerror}.") from None

    def recipe(self) -> Recipe:
        recipe = load_recipe(self.record()["recipe"])
        # Version 0.1.0 took a URL for a relative path.
        return (
            recipe.model_copy(update={"run_dir": f"./{recipe.run_dir}"}) if is_url(recipe.run_dir) else recipe
        )

    def metrics(self) -> list[dict[str, Any]]:
        return list(read_lines(self.metrics_file))

    def last_metrics(self) -> dict[str, Any]:
        return next(iter(deque(read_lines(self.metrics_file), maxlen=1)), {})

    def samples(self) -> list[dict[str, Any]]:
        return list(read_lines(self.samples_file))


def parse_record(content: bytes, name: str) -> dict[str, Any]:
    """A `run.json`, which errors call `name`."""
    try:
        record = json.loads(content)
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise InputError(f"{name}: damaged, or not written by samestep.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{name}: format {version} needs a newer samestep. Upgrade it.")
    if key := next((key for key in _KINDS if key in record and type(record[key]) is not _KINDS[key]), None):
        raise InputError(f"{name}: damaged, with no valid `{key}`.")
    if "identity" in record:
        record["identity"] = _RunRecord(record["identity"], name)
    return _RunRecord(record, name)


def open_run(path: str | os.PathLike[str]) -> RunFolder:
    run = RunFolder(user_path(path))
    if not run.record_file.is_file():
        found = "holds no run.json" if run.path.is_dir() else "is no folder"
        raise InputError(f"{run.path} {found}. Name a run's folder, its `run_dir`.")
    run.record()
    return run


def open_runs(paths: PathLike | Sequence[PathLike]) -> dict[str, RunFolder]:
    """Each run once, by its folder's name, with as many of its parents as tell it from the others."""
    opened = [open_run(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not opened:
        raise InputError("nothing to plot or compare. Name at least one run's folder.")

    distinct = {run.path.resolve(): run for run in opened}.values()
    runs = {Path(os.path.abspath(run.path)).parts: run for run in distinct}  # noqa: PTH100 (keeps a link's name)
    named = {}
    for parts, run in runs.items():
        depth = 1
        while depth < len(parts) and sum(other[-depth:] == parts[-depth:] for other in runs) > 1:
            depth += 1
        named[str(Path(*parts[-depth:]))] = run
    return named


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
