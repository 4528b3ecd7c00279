"""From a checkpoint of any layout to a stock Transformers folder."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import AutoConfig

from samestep.checkpoint.casting import cast_model, require_dtype
from samestep.checkpoint.merging import write_adapter, write_weights
from samestep.checkpoint.portable import make_portable
from samestep.checkpoint.reading import INDEX, STOCK, Checkpoint, Damaged, checkpoint_folders
from samestep.checkpoint.run_folder import RunFolder, open_run
from samestep.config import load_recipe
from samestep.console import warn
from samestep.errors import InputError
from samestep.files import replacing, require_vacant, user_path
from samestep.model.anatomy import stored_tensors
from samestep.model.pretrained import Pretrained
from samestep.model.spec import ModelSpec


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    step: int | None = None,
    base: str | os.PathLike[str] | None = None,
    dtype: str = "fp32",
) -> Path:
    """Write a checkpoint as a stock Transformers model in the new folder `out`, and return that.

    `run` is a run's folder or one checkpoint's. `step` chooses among a run's checkpoints; by default the
    newest whole one is taken. What did not train is read from the base model, and `base` names one that
    has moved. `dtype` is that of the weights: fp32, bf16 or fp16.
    """
    require_dtype(dtype)
    place, folder = user_path(run), user_path(out, "--out")
    require_vacant(folder, "--out")
    checkpoint = _whole(place) if (place / INDEX).is_file() else newest_checkpoint(open_run(place), step)
    if step not in (None, own := Checkpoint.open(checkpoint).state["progress"]["step"]):
        raise InputError(
            f"--step: {place} is the checkpoint of step {own}. Name its run to choose step {step}."
        )
    export_checkpoint(
        checkpoint, folder.resolve(), base=None if base is None else os.fspath(base), dtype=dtype
    )
    return folder


def newest_checkpoint(run: RunFolder, step: int | None = None) -> Path:
    """The newest whole checkpoint, or the one at `step`."""
    folders = checkpoint_folders(run.checkpoints)
    if step is not None and step not in folders:
        kept = ", ".join(map(str, sorted(folders))) or "none"
        raise InputError(f"{run.path} has no checkpoint at step {step}. It has: {kept}.")
    if step is not None:
        return _whole(folders[step])

    for folder in folders.values():
        try:
            return _whole(folder)
        except InputError as error:
            warn(str(error))
    raise InputError(f"{run.path} has no whole checkpoint yet.")


def export_checkpoint(folder: Path, out: Path, *, base: str | None = None, dtype: str = "fp32") -> None:
    """Put the model of a checkpoint that is known to be whole in the place of `out`."""
    checkpoint = Checkpoint.open(folder)
    spec = _spec(checkpoint, base)

    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as draft:
        shutil.copytree(folder / STOCK, draft, copy_function=shutil.copyfile)
        make_portable(draft)
        write_weights(checkpoint, spec, draft)
        if spec.recipe.tuning.method == "lora":
            write_adapter(checkpoint, spec, draft / "adapter")
        if dtype != "fp32":
            cast_model(draft, draft, dtype)


@contextmanager
def stock_model(name: str | os.PathLike[str]) -> Iterator[str]:
    """What `from_pretrained` takes, for a Hub id or the folder of a model, a run or a checkpoint."""
    place = user_path(name)
    run = RunFolder(place)
    if not run.record_file.is_file() and not (place / INDEX).is_file():
        yield str(place) if place.exists() else os.fspath(name)
    elif run.record_file.is_file() and run.record().get("status") == "finished" and run.model.is_dir():
        yield str(run.model)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            yield str(export(place, Path(scratch, "model")))


def _whole(folder: Path) -> Path:
    try:
        damage = Checkpoint.open(folder).damage()
    except Damaged as error:
        damage = str(error)
    if damage:
        raise InputError(f"{folder} is damaged: {damage}.")
    return folder


def _spec(checkpoint: Checkpoint, base: str | None) -> ModelSpec:
    """With the base model if there is need: a checkpoint holds no frozen weight, and no buffer."""
    recipe, config = (
        load_recipe(checkpoint.state["recipe"]),
        AutoConfig.from_pretrained(checkpoint.path / STOCK, trust_remote_code=False),
    )
    vars(config).pop("auto_map", None)  # or building the model could offer to run other code
    alone = ModelSpec(recipe, config, None)
    all_trained = all(checkpoint.shape(name) is not None for name in stored_tensors(alone.build_stock()))
    if all_trained or not recipe.model.pretrained:
        return alone
    return ModelSpec(recipe, config, _base_model(checkpoint, base))


def _base_model(checkpoint: Checkpoint, moved_to: str | None) -> Pretrained:
    known = checkpoint.state["identity"]["base_model"]
    pretrained = Pretrained(moved_to, None) if moved_to else Pretrained(known["name"], known["revision"])
    try:
        found = pretrained.fingerprint
    except InputError as error:
        raise InputError(f"{error} Say where the base model is now, with `samestep export --base`.") from None
    if found != known["fingerprint"]:
        raise InputError(
            f"{pretrained.name} holds other weights than those that {checkpoint.path} was tuned from. Name "
            "the original base model, with `samestep export --base`."
        )
    return pretrained
