"""Knowing data by its content, without reading all of it at every start."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from samestep.files import cache_folder, write_json

# Each version has a folder to itself, so releases that share a cache never read each other's entries.
_FACTS = "facts-v1"
# Reading a smaller file again costs about as much as looking it up.
_WORTH_REMEMBERING_BYTES = 1 << 18

Fact = TypeVar("Fact")


def fingerprint_of(*values: Any) -> str:
    """A short digest of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def stamp_of(path: Path) -> tuple[int, int, int, int]:
    """What any edit of a file changes. An editor can set mtime back, but not ctime."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def file_fact(path: Path, question: str, answer: Callable[[], Fact]) -> Fact:
    """`answer()`, a JSON value that depends on a file's bytes. It is kept until the file is touched."""
    return files_fact([path], question, answer)


def files_fact(paths: Sequence[Path], question: str, answer: Callable[[], Fact]) -> Fact:
    """As `file_fact`, for an answer that depends on several files."""
    stamps = [stamp_of(path) for path in paths]
    if sum(size for size, *_ in stamps) < _WORTH_REMEMBERING_BYTES:
        return answer()

    # File times advance in ticks, of up to seconds, and an edit within the same tick leaves no trace.
    changed = max(changed for _, _, changed, _ in stamps)
    tick = 2e9 if changed % 10**9 == 0 else 2e7
    if abs(time.time_ns() - changed) < tick:
        time.sleep(2 * tick / 1e9)

    places = fingerprint_of([str(path.absolute()) for path in paths])
    return remembered(f"{question} of {places}", fingerprint_of(stamps), answer)


def remembered(question: str, version: str, answer: Callable[[], Fact]) -> Fact:
    """`answer()`, a JSON value, kept in the cache for as long as `version` stays the same.

    One process works it out while the others wait. With no cache to write in, each does so itself.
    """
    entry = cache_folder() / _FACTS / f"{fingerprint_of(question)}.json"

    def recall() -> Fact | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads(entry.read_bytes())[version]
        return None

    if (known := recall()) is not None:
        return known

    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(entry.with_suffix(".lock")))
        if (known := recall()) is not None:
            return known

        found = answer()
        with suppress(OSError):
            write_json(entry, {version: found})
        return found
