"""What a list of sources means, for text and chat alike: their names, weights and files' splits."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from samestep.config.data import Source
from samestep.config.decoding import warn_once
from samestep.files import is_url

NamedSplit = Literal["train", "val", "test"]

_SPLITS: dict[str, NamedSplit] = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}


def source_names(sources: Sequence[Source]) -> list[str]:
    """A short label for each source, with no folder in it, and no two alike."""
    names: list[str] = []
    seen: Counter[str] = Counter()
    for source in sources:
        name = stem = _label(source)
        while name in names:
            seen[stem] += 1
            name = f"{stem}-{seen[stem] + 1}"
        names.append(name)
    return names


def source_weights(sources: Sequence[Source]) -> list[float] | None:
    """None if no source has a weight. Otherwise a source without one weighs 1."""
    if all(source.weight is None for source in sources):
        return None
    return [source.weight or 1 for source in sources]


def _label(source: Source) -> str:
    if source.hub:
        return source.hub.rpartition("/")[2]
    if source.name:
        return source.name
    path = source.path or ""
    parts = Path("/", path.partition("://")[2]).parts if is_url(path) else Path(path).resolve().parts
    plain = [part for part in parts if not set(part) & set("*?[")]
    return plain[-1].strip("./").partition(".")[0] or "data"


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
