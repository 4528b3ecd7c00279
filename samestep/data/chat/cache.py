"""Entries of the chat cache: folders of flat arrays, named by what they were made from."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.data.locking import locked
from samestep.files import cache_folder, replacing, require_writable, write_json

# Raise it with any change to how records become rows. Each version has a folder to itself.
FORMAT_VERSION = 2
_INDEX = "index.json"


@dataclass(frozen=True)
class Entry:
    folder: Path
    facts: dict[str, Any]

    def array(self, name: str, dtype: str) -> NDArray:
        path = self.folder / name
        return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)


def cached(key: str, build: Callable[[Path], dict[str, Any]]) -> Entry:
    """The entry for `key`. If it is absent or cut short, `build` writes its files and returns its facts.

    One process builds while the others wait.
    """
    folder = cache_folder() / f"chat-v{FORMAT_VERSION}" / key
    if entry := _whole(folder):
        return entry

    require_writable(folder.parent, "SAMESTEP_CACHE")
    with locked(folder):
        if entry := _whole(folder):
            return entry
        with replacing(folder) as draft:
            draft.mkdir()
            facts = build(draft)
            sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
            write_json(draft / _INDEX, {"format_version": FORMAT_VERSION, "sizes": sizes, "facts": facts})
    return Entry(folder, facts)


def _whole(folder: Path) -> Entry | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        index = json.loads((folder / _INDEX).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in index["sizes"].items()):
            return Entry(folder, index["facts"])
    return None
