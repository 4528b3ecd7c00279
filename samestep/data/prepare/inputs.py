"""The files and Hub data sets that a preparation reads, each known by its content."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.config.data import Source, known_encoding
from samestep.console import say
from samestep.data.fingerprints import files_fact, fingerprint_of, stamp_of
from samestep.data.reading import hub_documents, hub_identity, read_documents, remembered_hash
from samestep.data.shards.manifest import InputEntry
from samestep.data.sources import document_splits
from samestep.errors import InputError
from samestep.files import PathLike

HUB_PREFIX = "hub:"


@dataclass(frozen=True)
class Input:
    entry: InputEntry
    origin: Path | Source
    stamp: tuple[int, ...] = ()  # of a file, from before it was hashed

    def documents(self) -> Iterator[Iterable[str]]:
        """Each as pieces of text."""
        if isinstance(self.origin, Source):
            return hub_documents(self.origin)
        return read_documents(self.origin, self.entry.field, encoding=self.entry.encoding)

    def require_unchanged(self) -> None:
        if (
            isinstance(self.origin, Path)
            and stamp_of(self.origin) != self.stamp
            and remembered_hash(self.origin) != self.entry.hash
        ):
            raise InputError(f"{self.origin}: changed while it was being read. Run again once it is whole.")


def named_sources(
    inputs: PathLike | Sequence[PathLike], field: str | None, encoding: str | None = None, **part: str | None
) -> list[Source]:
    """A command's inputs as sources. `part` is the `name`, `split` and `revision` of those on the Hub."""
    words = [os.fspath(word) for word in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if not words:
        raise InputError("inputs: none given. Name a file, a folder or hub:ORG/NAME.")
    if any(part.values()) and not any(word.startswith(HUB_PREFIX) for word in words):
        raise InputError("name, split and revision choose from a Hub data set. Give one as hub:ORG/NAME.")
    if HUB_PREFIX in words:
        raise InputError("inputs: hub: names no data set. Write it as hub:ORG/NAME, with no space.")

    try:
        reading = {"field": field, "encoding": known_encoding(encoding)}
    except ValueError as error:
        raise InputError(f"encoding: {error}, not {encoding!r}.") from None

    return [
        Source.model_validate({"hub": word.removeprefix(HUB_PREFIX), **reading, **part})
        if word.startswith(HUB_PREFIX)
        else Source.model_validate({"path": word, **reading})
        for word in words
    ]


def inputs_of(source: Source, files: Sequence[Path] = ()) -> list[Input]:
    """A Hub source, or the `files` of a local one without those of a test split."""
    reading: dict[str, Any] = {
        "field": None if source.field == "text" else source.field,
        "encoding": source.encoding,
    }
    if source.hub:
        identity = fingerprint_of(hub_identity(source))
        name = " ".join(filter(None, [source.hub, source.name, source.split or "train"]))
        entry = InputEntry(name=name, hash=identity, bytes=None, split="train", **reading)
        return [Input(entry, source)]

    inputs = []
    stamps = [stamp_of(path) for path in files]
    digests = files_fact(files, "hashes", lambda: list(map(remembered_hash, files)))
    for path, stamp, digest, split in zip(files, stamps, digests, document_splits(files), strict=True):
        if split != "test":
            entry = InputEntry(name=_name(path), hash=digest, bytes=stamp[0], split=split, **reading)
            inputs.append(Input(entry, path, stamp))
    return inputs


def _name(path: Path) -> str:
    """A file's name, with any bytes that are not UTF-8 replaced, as JSON needs."""
    return path.name.encode(errors="replace").decode()


def suggest_elsewhere(source: Source, out: str, then: str, **options: str | int) -> None:
    """Give the command that prepares this on another machine. `then` says what to do with its `out`."""
    words = ["samestep", "prepare", HUB_PREFIX + source.hub if source.hub else str(source.path)]
    part = {"name": source.name, "split": source.split, "revision": source.revision} if source.hub else {}
    for key, value in {**part, "field": source.field, **options, "out": out}.items():
        if value is not None:
            words.append(f"--{key.replace('_', '-')}={value}")

    say(
        "This uses no GPU. To do it on a cheap machine instead, press Ctrl-C, and run there:\n\n"
        f"    {shlex.join(words)}\n\nThen {then}.\n"
    )
