"""A picture of one run, or of several overlaid."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from samestep.checkpoint.run_folder import open_runs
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
    from samestep.publishing.figure import render

    if x not in X_KEYS:
        raise InputError(f"x: should be step, tokens or time, not {x!r}.")
    named = open_runs(runs)
    folders = list(named.values())
    path = user_path(out, "--out") if out else folders[0].plot if len(folders) == 1 else Path("runs.png")
    kind = _format(path)

    picture = render({name: run.metrics() for name, run in named.items()}, X_KEYS[x], kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(picture)
    return path


def _format(path: Path) -> str:
    kind = path.suffix.lower().lstrip(".")
    if kind not in FORMATS or path.is_dir():
        raise InputError(f"--out: {path} is no picture's name. End it in .png, .svg, .pdf or .jpg.")
    require_writable(path.parent, "--out")
    return kind
