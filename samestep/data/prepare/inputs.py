"""The files and Hub data sets that a preparation reads, each known by its content."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from samestep.config.data import Source
from samestep.data.fingerprints import file_fact, files_fact, fingerprint_of
from samestep.data.reading import content_hash, hub_documents, hub_identity, read_documents
from samestep.data.shards.manifest import InputEntry
from samestep.data.splits import document_splits


@dataclass(frozen=True)
class Input:
    entry: InputEntry
    origin: Path | Source

    def documents(self, skip: int = 0) -> Iterator[Iterable[str]]:
        """The documents after the first `skip`, each as pieces of text."""
        if isinstance(self.origin, Source):
            return hub_documents(self.origin, skip=skip)
        return islice(read_documents(self.origin, self.entry.field), skip, None)


def inputs_of(source: Source, files: Sequence[Path] = ()) -> list[Input]:
    """A Hub source, or the `files` of a local one without those of a test split."""
    field = None if source.field == "text" else source.field
    if source.hub:
        identity = fingerprint_of(hub_identity(source))
        entry = InputEntry(name=source.hub, hash=identity, bytes=None, field=field, split="train")
        return [Input(entry, source)]

    def hashes() -> list[str]:
        return [_hash(path) for path in files]

    inputs = []
    digests = files_fact(files, "hashes", hashes)
    for path, digest, split in zip(files, digests, document_splits(files), strict=True):
        if split != "test":
            entry = InputEntry(
                name=_name(path), hash=digest, bytes=path.stat().st_size, field=field, split=split
            )
            inputs.append(Input(entry, path))
    return inputs


def _hash(path: Path) -> str:
    return file_fact(path, "hash", lambda: content_hash(path))


def _name(path: Path) -> str:
    """A file's name, with any bytes that are not UTF-8 replaced, as JSON needs."""
    return path.name.encode(errors="replace").decode()
