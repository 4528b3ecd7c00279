"""Shards in object storage, read by byte ranges through a bounded cache on disk.

The shuffle draws on a few hundred runs of neighbouring rows at a time. So a step asks for all the blocks that
it lacks at once, and the steps after it find most of theirs in the cache.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from samestep.data.fingerprints import fingerprint_of, remembered
from samestep.data.remote import RemoteFile
from samestep.data.rows import Ids
from samestep.data.shards.formats import Header, read_header
from samestep.data.shards.manifest import Manifest
from samestep.data.shards.shard import Shard, refuse_negative, scan, tail_hash
from samestep.data.storage import REQUESTS_AT_ONCE, setting
from samestep.files import cache_folder

BLOCK_BYTES = 1 << 18

_BLOCKS = "blocks-v1"
_SCAN_BYTES = 1 << 23
_CHECKSUM_BYTES = 16

# Two pools, since a shard waits for its blocks.
_shard_readers = ThreadPoolExecutor(REQUESTS_AT_ONCE, "samestep-shards")
_block_readers = ThreadPoolExecutor(REQUESTS_AT_ONCE, "samestep-blocks")


@dataclass(frozen=True)
class BlockCache:
    """A fixed number of files, of which each block has one that it may lie in.

    So it never outgrows its bound, and processes share it with no lock: a file that holds another block, or
    was torn by a crash or a second writer, fails its checksum and is a miss.
    """

    folder: Path
    slots: int

    def get(self, name: str, number: int) -> memoryview | None:
        with suppress(OSError):
            content = memoryview(self._slot(name, number).read_bytes() if self.slots else b"")
            if content[:_CHECKSUM_BYTES] == _checksum(name, number, content[_CHECKSUM_BYTES:]):
                return content[_CHECKSUM_BYTES:]
        return None

    def put(self, name: str, number: int, data: bytes) -> None:
        """With no room or no right to write, blocks are just fetched again."""
        if self.slots:
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                self._slot(name, number).write_bytes(_checksum(name, number, data) + data)

    def _slot(self, name: str, number: int) -> Path:
        return self.folder / str((xxhash.xxh3_64_intdigest(name.encode()) + number) % self.slots)


@dataclass(frozen=True)
class RemoteShard(Shard):
    path: RemoteFile
    cache: BlockCache

    def copy(self, requests: Sequence[tuple[int, Ids]]) -> None:
        # Blocks count from the first token, so none cuts one in two.
        size = BLOCK_BYTES // self.header.dtype.itemsize
        numbers = [range(start // size, (start + len(into) - 1) // size + 1) for start, into in requests]
        blocks = self._blocks({number for needed in numbers for number in needed})

        for (start, into), needed in zip(requests, numbers, strict=True):
            pieces = [blocks[n][max(0, start - n * size) : start + len(into) - n * size] for n in needed]
            into[:] = np.concatenate(pieces)
            self._require_known(into)

    def _blocks(self, numbers: set[int]) -> dict[int, np.ndarray]:
        name = f"{self.path} {self.path.entry} {self.header.offset}"
        found: dict[int, bytes | memoryview] = {n: held for n in numbers if (held := self.cache.get(name, n))}

        if lacking := sorted(numbers - found.keys()):
            fetched = list(_block_readers.map(self._fetch, lacking))
            self.path.require_unchanged()
            for number, data in zip(lacking, fetched, strict=True):
                self.cache.put(name, number, data)
                found[number] = data
        return {number: np.frombuffer(data, self.header.dtype) for number, data in found.items()}

    def _fetch(self, number: int) -> bytes:
        start = self.header.offset + number * BLOCK_BYTES
        return self.path.store.read_range(
            self.path.path, start, min(start + BLOCK_BYTES, self.path.entry.size)
        )


def open_remote_shard(path: RemoteFile, trusted: Manifest | None) -> RemoteShard:
    """Check a shard. Its tokens are read through once for each version, unless `trusted` describes them."""
    header, version = read_header(path), fingerprint_of(path.entry)
    blocks = _block_cache(cache_folder() / _BLOCKS, setting("SAMESTEP_STREAM_CACHE_GIB", 8))

    if trusted and (recorded := _recorded_hash(path, header, trusted)):
        # A shard that was replaced since this machine first saw it may not be the manifest's any more.
        first_seen = remembered(f"first version of {path} as {recorded}", "1", lambda: version)
        if first_seen == version:
            return RemoteShard(path, header, recorded, trusted.vocab_size - 1, blocks)

    def scanned() -> tuple[str, int, int]:
        found = scan(path, header, _SCAN_BYTES)
        path.require_unchanged()
        return found

    digest, lowest, highest = remembered(f"ids of {path} as {header.dtype.str}", version, scanned)
    refuse_negative(path, lowest)
    return RemoteShard(path, header, digest, highest, blocks)


def copy_together(work: Sequence[tuple[Shard, Sequence[tuple[int, Ids]]]]) -> None:
    """`Shard.copy` for several shards. Those in a bucket all wait for their replies at the same time."""
    if len(work) > 1 and any(isinstance(shard, RemoteShard) for shard, _ in work):
        list(_shard_readers.map(lambda job: job[0].copy(job[1]), work))
    else:
        for shard, requests in work:
            shard.copy(requests)


def _recorded_hash(path: RemoteFile, header: Header, manifest: Manifest) -> str | None:
    """What the manifest says of a shard, if its header and its last tokens agree with that."""
    entry = next(entry for entry in manifest.shards if entry.file == path.name)
    if (entry.tokens, np.dtype(manifest.dtype)) != (header.tokens, header.dtype):
        return None
    # Full shards all have one length, so an upload that was cut short or went by size leaves old ones.
    return entry.hash if not entry.tail or entry.tail == tail_hash(path, header) else None


@cache
def _block_cache(folder: Path, gib: float) -> BlockCache:
    slots = int(gib * (1 << 30)) // (_CHECKSUM_BYTES + BLOCK_BYTES)
    with suppress(OSError):
        for path in folder.iterdir():
            if path.name.isdecimal() and int(path.name) >= slots:  # from when the bound was higher
                path.unlink(missing_ok=True)
    return BlockCache(folder, slots)


def _checksum(name: str, number: int, data: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(f"{name} {number}\n".encode())
    digest.update(data)
    return digest.digest()
