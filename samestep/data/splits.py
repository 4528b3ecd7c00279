"""Which of a folder's files are for training, and which for validation, by their names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from samestep.config.decoding import warn_once

NamedSplit = Literal["train", "val", "test"]

_SPLITS: dict[str, NamedSplit] = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}


def named_splits(paths: Sequence[Path]) -> list[NamedSplit | None]:
    """`train`, `val` or `test` for each file that has one as a whole word of its name; the last one counts.

    Below the folder that all the files share, one named `val` or `test` decides for all that it holds, as
    in `val/train_000000.npy`.
    """
    if not paths:
        return []
    absolute = [path.absolute() for path in paths]
    root = os.path.commonpath([path.parent for path in absolute])

    def split_of(path: Path) -> NamedSplit | None:
        words = re.findall(r"[^\W\d_]+", str(path).lower())
        held_out = [part for part in path.parent.parts if _SPLITS.get(part.lower()) in ("val", "test")]
        return next(
            (_SPLITS[word] for word in map(str.lower, [*held_out, *words[::-1]]) if word in _SPLITS), None
        )

    return [split_of(path.relative_to(root)) for path in absolute]


def document_splits(paths: Sequence[Path]) -> list[NamedSplit]:
    """The split of each file of documents.

    Names count only where they plainly divide a data set: every file has a split, and some are `train`.
    So a `test_parser.py` or `Val d'Isere.txt` among other documents is trained on like the rest.
    """
    named = named_splits(paths)
    if "train" in named and None not in named:
        return [split for split in named if split]

    held = [path for path, split in zip(paths, named, strict=True) if split in ("val", "test")]
    if "train" in named and held:
        warn_once(
            f"{held[0]} is not held out, since {paths[named.index(None)]} is named for no split (train, val "
            "or test). Rename or move that file, or name the files in data.train and data.val."
        )
    return ["train"] * len(paths)
