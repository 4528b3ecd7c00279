"""Which of a folder's files are for training, and which for validation, by their names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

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

    Folders below the one that all the files share are part of the name, as in `val/0.npy`.
    """
    absolute = [path.absolute() for path in paths]
    root = os.path.commonpath([path.parent for path in absolute])
    names = (re.findall(r"[^\W\d_]+", str(path.relative_to(root)).lower()) for path in absolute)
    return [next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None) for words in names]


def document_splits(paths: Sequence[Path]) -> list[NamedSplit]:
    """The split of each file of documents.

    Names count only where they plainly divide a data set: every file has a split, and some are `train`.
    So a `test_parser.py` or `Val d'Isere.txt` among other documents is trained on like the rest.
    """
    named = named_splits(paths)
    divided = "train" in named and None not in named
    return [split if split and divided else "train" for split in named]
