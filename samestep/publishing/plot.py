"""A picture of one run, or of several overlaid."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from samestep.checkpoint.run_folder import RunFolder, open_run
from samestep.errors import InputError
from samestep.files import PathLike, replacing, require_writable, user_path

X_KEYS = {"step": "step", "tokens": "tokens", "time": "train_time"}
FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


def plot(
    runs: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    x: Literal["step", "tokens", "time"] = "step",
) -> Path:
    """Draw the losses, learning rate, gradient norm and HellaSwag accuracy of runs, and return the file.

    A run may still be training. `out` defaults to a single run's `loss.png`, or else to `runs.png`; its
    suffix chooses the format. `x="time"` is the time spent training, without evaluations and pauses.
    """
    from samestep.publishing.figure import Series, render

    if x not in X_KEYS:
        raise InputError(f"x: should be step, tokens or time, not {x!r}.")
    folders = _open(runs)
    path = user_path(out, "--out") if out else folders[0].plot if len(folders) == 1 else Path("runs.png")
    kind = _format(path)

    series = [Series(name, run.metrics()) for name, run in zip(_names(folders), folders, strict=True)]
    picture = render(series, X_KEYS[x], kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(picture)
    return path


def _open(runs: PathLike | Sequence[PathLike]) -> list[RunFolder]:
    opened = [open_run(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not opened:
        raise InputError("nothing to plot. Name at least one run's folder.")
    return list({run.path.resolve(): run for run in opened}.values())


def _format(path: Path) -> str:
    kind = path.suffix.lower().lstrip(".")
    if kind not in FORMATS or path.is_dir():
        raise InputError(f"--out: {path} is no picture's name. End it in .png, .svg, .pdf or .jpg.")
    require_writable(path.parent, "--out")
    return kind


def _names(runs: Sequence[RunFolder]) -> list[str]:
    """Each run's folder name, with as many of its parents as tell it from the others."""
    paths = [Path(os.path.abspath(run.path)).parts for run in runs]  # noqa: PTH100 (keeps a link's name)
    names = []
    for parts in paths:
        depth = 1
        while depth < len(parts) and sum(other[-depth:] == parts[-depth:] for other in paths) > 1:
            depth += 1
        names.append(str(Path(*parts[-depth:])))
    return names
