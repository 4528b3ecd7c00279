"""A run or a checkpoint as the base of another run, which needs the same weights whenever it resumes.

The parent trains on and rotates its checkpoints, so the weights are kept in samestep's cache.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from samestep.checkpoint.export import choose_checkpoints, export_once, found_again, kept_models
from samestep.checkpoint.mirror_folder import MirrorFolder
from samestep.checkpoint.run_folder import RunFolder
from samestep.config import Recipe, load_recipe
from samestep.console import is_main_process, say
from samestep.data.locking import make_once
from samestep.data.model_folders import is_checkpoint, is_finished, run_of
from samestep.data.storage import StorageError
from samestep.errors import prefixed
from samestep.files import user_path
from samestep.model.pretrained import Pretrained


def base_folder(recipe: Recipe, *, trust_remote_code: bool = False) -> Path | None:
    """A stock model of the run or checkpoint that `model.pretrained` names. None if it names neither."""
    if not (name := recipe.model.pretrained):
        return None
    place = user_path(name)
    if not (is_checkpoint(place) or run_of(place)):
        return None

    known = _began_from(recipe)
    if known and (folder := found_again(known, name, trust_remote_code=trust_remote_code)):
        return folder
    if is_finished(place):
        return _linked(RunFolder(place).model)

    with prefixed("model.pretrained"):
        (checkpoint,) = choose_checkpoints(place)
        folder = export_once(checkpoint, trust_remote_code=trust_remote_code)
    if is_main_process() and not known:
        say(
            f"model.pretrained: {checkpoint.path} is kept in {folder}, which the run needs in order to resume"
        )
    return folder


def _began_from(recipe: Recipe) -> dict[str, Any] | None:
    """The base model of the run, or of the one it forks, unless the recipe has come to name another."""
    for record in _records(recipe):
        if load_recipe(record["recipe"]).model.pretrained == recipe.model.pretrained:
            return record["identity"]["base_model"]
    return None


def _records(recipe: Recipe) -> Iterator[dict[str, Any]]:
    """The run's own `run.json`, which a new disk has yet to fetch, and then its parent's."""
    if (run := RunFolder(user_path(recipe.run_dir))).record_file.is_file():
        yield run.record()
    elif recipe.checkpoint.mirror:
        with suppress(StorageError):  # the mirror's own check refuses the run, and says why
            yield MirrorFolder(recipe.checkpoint.mirror).record()
    if recipe.fork and (parent := RunFolder(user_path(recipe.fork.run))).record_file.is_file():
        yield parent.record()


def _linked(model: Path) -> Path:
    """A finished run may be trained longer, which replaces its model. Hard links keep this one for free."""
    kept = kept_models() / Pretrained(str(model), None).fingerprint
    with suppress(OSError):  # the cache may be on another file system
        make_once(kept, partial(shutil.copytree, model, copy_function=os.link))
    return model
