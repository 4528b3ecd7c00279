"""Which of a folder's files are for training, and which for validation, by their names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def named_splits(paths: Sequence[Path]) -> list[str | None]:
    """`train`, `val` or `test` for each file that has one as a whole word of its name; the last one counts.

    Folders below the one that all the files share are part of the name, as in `val/0.npy`.
    """
    absolute = [path.absolute() for path in paths]
    root = os.path.commonpath([path.parent for path in absolute])
    names = (re.findall(r"[^\W\d_]+", str(path.relative_to(root)).lower()) for path in absolute)
    return [next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None) for words in names]
