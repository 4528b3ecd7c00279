"""Writing a split's tokens as NumPy files, in a way that can be taken back to any earlier token."""

import struct
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from samestep.data.shards.manifest import Split
from samestep.errors import InputError
from samestep.files import flush_to_disk

_HEADER_BYTES = 128


class ShardWriter:
    """Appends to `SPLIT_000000.npy` and its successors. Their bytes depend on the tokens alone."""

    def __init__(self, folder: Path, split: Split, dtype: np.dtype, shard_tokens: int) -> None:
        self._folder = folder
        self._split = split
        self._dtype = dtype
        self._shard_tokens = shard_tokens
        self._unflushed: set[Path] = set()
        self.tokens = 0

    @property
    def paths(self) -> list[Path]:
        return [self._path(number) for number in range(-(-self.tokens // self._shard_tokens))]

    def append(self, ids: NDArray) -> None:
        while len(ids):
            number, held = divmod(self.tokens, self._shard_tokens)
            part, ids = ids[: self._shard_tokens - held], ids[self._shard_tokens - held :]
            self._write(self._path(number), held, part)
            self.tokens += len(part)

    def rewind(self, tokens: int) -> None:
        """Keep the first `tokens` that are on disk, and drop whatever was written after them."""
        self.tokens = tokens
        kept = self.paths
        for path in set(self._folder.glob(f"{self._split}_[0-9]*.npy")) - set(kept):
            path.unlink()

        for number, path in enumerate(kept):
            held = min(self._shard_tokens, tokens - number * self._shard_tokens)
            if not path.exists() or path.stat().st_size < _HEADER_BYTES + held * self._dtype.itemsize:
                raise InputError(
                    f"{path}: has lost tokens since it was written. Empty its folder, and retry."
                )
            if path == kept[-1]:
                self._write(path, held, np.empty(0))

    def flush(self) -> None:
        """Make all that was written survive a power cut."""
        for path in [*self._unflushed, self._folder]:
            if path.exists():
                flush_to_disk(path)
        self._unflushed.clear()

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._split}_{number:06d}.npy"

    def _write(self, path: Path, held: int, ids: NDArray) -> None:
        """Make `ids` the end of a shard, after its first `held` tokens."""
        # NumPy's own header may be spelt or padded differently by another release.
        about = f"{{'descr': '{self._dtype.str}', 'fortran_order': False, 'shape': ({held + len(ids)},), }}"
        about = about.ljust(_HEADER_BYTES - npy.MAGIC_LEN - 3) + "\n"

        with path.open("r+b" if held else "wb") as file:
            file.write(npy.magic(1, 0) + struct.pack("<H", len(about)) + about.encode())
            file.seek(_HEADER_BYTES + held * self._dtype.itemsize)
            file.write(ids.astype(self._dtype, copy=False).tobytes())
            file.truncate()
        self._unflushed.add(path)
