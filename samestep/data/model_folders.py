"""Where a model's files lie, when it is named by its run or by a checkpoint."""

import json
import re
from pathlib import Path

from samestep.errors import InputError
from samestep.files import user_path


def model_folder(folder: Path, key: str) -> Path:
    """With the config and tokenizer: a finished run's `model/`, a checkpoint's `stock/`, or `folder` itself.

    `key` names the setting.
    """
    if is_checkpoint(folder):
        return folder / "stock"
    if (run := run_of(folder)) is None:
        return folder
    if is_finished(run):
        return run / "model"

    if not (kept := sorted(path for path in run.glob("checkpoints/step-*") if is_checkpoint(path))):
        raise InputError(f"{key}: {run} is a run with no checkpoint yet.")
    return kept[-1] / "stock"


def is_checkpoint(folder: Path) -> bool:
    return (folder / "index.json").is_file() and (folder / "stock").is_dir()


def run_of(folder: Path) -> Path | None:
    """The run that `folder` is, or of which it is a checkpoint, though that may have been rotated away."""
    in_run = folder.parent.name == "checkpoints" and re.fullmatch(r"step-\d+", folder.name)
    run = folder.parent.parent if in_run else folder
    return run if (run / "run.json").is_file() and not (folder / "config.json").is_file() else None


def is_finished(run: Path) -> bool:
    try:
        return (
            json.loads((run / "run.json").read_bytes())["status"] == "finished" and (run / "model").is_dir()
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def adapter_folder(name: str) -> Path:
    """Of `tuning.adapter`: PEFT's own folder, or the one in a model or a finished run."""
    place = user_path(name, "tuning.adapter")
    for folder in (place, place / "adapter", *([place / "model" / "adapter"] if is_finished(place) else [])):
        if (folder / "adapter_config.json").is_file():
            return folder
    raise InputError(
        f"tuning.adapter: {name} holds no adapter_config.json. Name a PEFT adapter's folder, a finished LoRA "
        "run, or what `samestep export` made of one."
    )


def adapter_tokenizer(name: str) -> Path | None:
    """The folder of the tokenizer that an adapter was trained with, if that was saved in it or around it."""
    folder = adapter_folder(name)
    places = [folder, folder.parent] if folder.name == "adapter" else [folder]
    return next((place for place in places if (place / "tokenizer.json").is_file()), None)
