"""Entries of the chat cache: folders of flat arrays, named by what they were made from."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.data.fingerprints import file_fact, fingerprint_of
from samestep.data.locking import locked
from samestep.data.reading import content_hash
from samestep.files import cache_folder, replacing, require_writable, write_json

# Raise it with any change to how records become rows. Each version has a folder to itself.
FORMAT_VERSION = 5
_INDEX = "index.json"


@dataclass(frozen=True)
class Entry:
    folder: Path
    facts: dict[str, Any]

    def array(self, name: str, dtype: str) -> NDArray:
        """Mapped by Arrow, whose map outlives its descriptor. NumPy's holds one for as long as it lives."""
        import pyarrow

        with pyarrow.memory_map(str(self.folder / name)) as file:
            return np.frombuffer(file.read_buffer(), dtype)


def cached(key: str, build: Callable[[Path], dict[str, Any]]) -> Entry:
    """The entry for `key`. If it is absent or damaged, `build` writes its files and returns its facts.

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
            hashes = {path.name: content_hash(path) for path in draft.iterdir()}
            index = {"hashes": hashes, "facts": facts, "check": fingerprint_of(key, hashes, facts)}
            write_json(draft / _INDEX, {"format_version": FORMAT_VERSION, **index})
    return Entry(folder, facts)


def _whole(folder: Path) -> Entry | None:
    """A file is read through once, and again only after it is touched."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        index = json.loads((folder / _INDEX).read_bytes())
        if index["check"] == fingerprint_of(folder.name, index["hashes"], index["facts"]) and all(
            file_fact(folder / name, "hash", partial(content_hash, folder / name)) == digest
            for name, digest in index["hashes"].items()
        ):
            return Entry(folder, index["facts"])
    return None
