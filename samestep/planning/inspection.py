"""`inspect`, for a recipe or for a run's folder."""

import os

from samestep.checkpoint.run_folder import RunFolder, open_run
from samestep.config import Overrides, RecipeLike, load_recipe
from samestep.console import warn
from samestep.data.inspection import Inspection, inspect_rows
from samestep.data.inspection import inspect as inspect_recipe
from samestep.data.phases import Skips, open_phases
from samestep.errors import InputError
from samestep.files import is_url, user_path


def inspect(
    recipe: RecipeLike = None, overrides: Overrides = (), *, rows: int | None = 3, step: int | None = None
) -> Inspection:
    """The rows that a recipe, or the run in a folder, trains on, in training's order.

    They are the first `rows`, or for None all of the first epoch (with phases, of the whole run). Given
    `step`, they are all the rows of that update, counted from 1.
    """
    run = _run_at(recipe)
    if run is None:
        return inspect_recipe(recipe, overrides, rows=rows, step=step)

    record = run.record()
    own = run.recipe().model_copy(update={"run_dir": str(run.path.absolute())})
    phases = open_phases(load_recipe(own, overrides))
    recorded = [[0, record["identity"]["data"]], *record["identity"].get("phases", [])]
    if [[phase.start, phase.fingerprint] for phase in phases] != recorded:
        warn(f"the data is not what the run in {run.path} recorded, so these may not be the rows it read.")
    return inspect_rows(phases, rows, step, _skips(run, record.get("skips") or []))


def _run_at(recipe: RecipeLike) -> RunFolder | None:
    if not isinstance(recipe, str | os.PathLike) or is_url(os.fspath(recipe)):
        return None
    return open_run(recipe) if os.path.isfile(user_path(recipe) / "run.json") else None  # noqa: PTH113


def _skips(run: RunFolder, skips: object) -> Skips:
    def is_pair(skip: object) -> bool:
        return isinstance(skip, list) and [type(n) for n in skip] == [int, int] and min(skip) >= 0

    if not isinstance(skips, list) or not all(map(is_pair, skips)):
        raise InputError(f"{run.record_file}: damaged, with no valid `skips`.")
    return skips
