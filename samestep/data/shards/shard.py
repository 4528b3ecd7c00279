"""One shard. On a disk, it is checked from end to end and then read through short-lived memory maps."""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from samestep.data.fingerprints import file_fact, stamp_of
from samestep.data.remote import AnyPath
from samestep.data.rows import Ids
from samestep.data.shards.formats import Header, read_header
from samestep.errors import InputError

_SCAN_BYTES = 1 << 20
# Storage is asked for this much around each row. The shuffle soon comes back for the rest of it.
_BLOCK_BYTES = 1 << 18
_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class Shard(ABC):
    path: AnyPath
    header: Header
    hash: str  # of the tokens alone, so the same under any header
    highest: int  # the greatest id

    @abstractmethod
    def copy(self, requests: Sequence[tuple[int, Ids]]) -> None:
        """Fill each array with the tokens from its start on."""

    def _require_known(self, ids: Ids) -> None:
        # Seen as unsigned, a negative id is too great as well.
        if int(ids.view(np.uint64).max()) > self.highest:
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(f"{self.path}: changed while it was being read. Restore it, then run again.")


@dataclass(frozen=True)
class LocalShard(Shard):
    """Nothing stays open or mapped, so neither descriptors nor resident pages add up over a corpus."""

    path: Path
    stamp: tuple[int, ...]

    def copy(self, requests: Sequence[tuple[int, Ids]]) -> None:
        try:
            with self.path.open("rb", buffering=0) as file:
                # People touch files to keep them from a scratch disk's purge, so only the tokens count.
                if stamp_of(self.path) != self.stamp and open_shard(self.path).hash != self.hash:
                    raise self._changed()
                for start, into in requests:
                    self._copy(file.fileno(), start, into)
        except OSError as error:
            raise InputError(f"{self.path}: can no longer be read ({error.strerror}). Restore it.") from None

    def _copy(self, descriptor: int, start: int, into: Ids) -> None:
        dtype = self.header.dtype
        begin = self.header.offset + start * dtype.itemsize
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, begin - begin % _BLOCK_BYTES, _BLOCK_BYTES, os.POSIX_FADV_WILLNEED)

        lead = begin % mmap.ALLOCATIONGRANULARITY
        length = lead + len(into) * dtype.itemsize
        with mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=begin - lead) as mapped:
            into[:] = np.frombuffer(mapped, dtype, offset=lead)
        self._require_known(into)


def open_shard(path: Path) -> LocalShard:
    """Check a shard. Its tokens are read through once, and again only after the file is touched."""
    header = read_header(path)
    stamp = stamp_of(path)
    digest, lowest, highest = file_fact(path, f"ids as {header.dtype.str}", lambda: scan(path, header))
    refuse_negative(path, lowest)
    return LocalShard(path, header, digest, highest, stamp)


def refuse_negative(path: AnyPath, lowest: int) -> None:
    if lowest < 0:
        raise InputError(f"{path}: holds the id {lowest}, and no token's is negative. Make it again.")


def scan(path: AnyPath, header: Header, chunk_bytes: int = _SCAN_BYTES) -> tuple[str, int, int]:
    """The hash of the tokens, and the least and the greatest id."""
    digest = xxhash.xxh3_128(header.dtype.str.encode())
    lowest = highest = 0
    with path.open("rb") as file:
        file.seek(header.offset)
        while chunk := file.read(chunk_bytes):
            digest.update(chunk)
            ids = np.frombuffer(chunk, header.dtype)
            highest = max(highest, int(ids.max()))
            if header.dtype.kind == "i":
                lowest = min(lowest, int(ids.min()))
    return digest.hexdigest(), lowest, highest


def tail_hash(path: AnyPath, header: Header) -> str | None:
    """Of the last tokens of a shard that has more. Nearly any change to a corpus shifts them."""
    if (size := header.tokens * header.dtype.itemsize) <= _TAIL_BYTES:
        return None
    with path.open("rb") as file:
        file.seek(header.offset + size - _TAIL_BYTES)
        return xxhash.xxh3_64_hexdigest(file.read(_TAIL_BYTES))
