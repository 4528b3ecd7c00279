"""Reading several parts at once.

A reader is a process that tokenizes a part into a spool: a hidden folder where the tokens wait for their turn
in the shards. A spool is named for what it holds and outlasts a stop, so its part is not read again.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from samestep.data.fingerprints import fingerprint_of
from samestep.data.prepare.parts import PART_BYTES, InputPart, batches
from samestep.data.progress import Pace
from samestep.data.shards.formats import dtype_for
from samestep.data.shards.manifest import FORMAT_VERSION, Place, Stored
from samestep.data.shards.writer import ShardWriter
from samestep.data.tokenizers import Tokenizer
from samestep.data.workers import Pool, encoded
from samestep.errors import InputError
from samestep.files import remove, write_json

SPOOLS = ".parts"
_STATE = "state.json"
_CHUNK_TOKENS = 1 << 22
# Each holds a connection and its own `datasets`. Further cores tokenize for them.
_MOST_HUB_READERS = 16


class Spooled(Stored):
    """A spool holds `tokens` for its part up to `place`."""

    place: Place
    tokens: int = 0
    finished: bool = False


@dataclass(frozen=True)
class Spool:
    folder: Path
    part: InputPart
    workers: int = 1

    def state(self) -> Spooled:
        return _read_state(self.folder) or Spooled(place=self.part.start)

    def fill(self, tokenizer: Tokenizer) -> Generator[int, None, None]:
        """Tokenize what is left of the part, and yield the count of tokens after each batch."""
        state, pace = self.state(), Pace()
        if state.finished:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        writer, place = self._writer(tokenizer), state.place

        def save(finished: bool = False) -> None:
            for given in self.part.inputs:
                given.require_unchanged()
            writer.flush()
            now = Spooled(place=place, tokens=writer.tokens, finished=finished)
            write_json(self.folder / _STATE, now.model_dump())

        with closing(encoded(tokenizer, batches(self.part, tokenizer, place), self.workers)) as stream:
            for ids, reached in stream:
                writer.append(ids)
                place = reached
                pace.when_due(save)
                yield writer.tokens
        save(finished=True)

    def chunks(self, tokenizer: Tokenizer) -> Iterator[NDArray]:
        return map(np.load, self._writer(tokenizer).paths)

    def _writer(self, tokenizer: Tokenizer) -> ShardWriter:
        writer = ShardWriter(self.folder, "train", dtype_for(tokenizer.vocab_size), _CHUNK_TOKENS)
        writer.rewind(self.state().tokens)
        return writer


class ReaderPool:
    """Fills the spools of the parts that come next: two for each reader, which bounds the disk they take.

    With one worker, one part or little text, there are no readers.
    """

    def __init__(self, folder: Path, parts: Sequence[InputPart], tokenizer: Tokenizer, workers: int) -> None:
        self.spools = [Spool(folder / SPOOLS / _name(part, tokenizer), part) for part in parts]
        for stale in set((folder / SPOOLS).glob("*")) - {spool.folder for spool in self.spools}:
            remove(stale)

        left = [number for number, spool in enumerate(self.spools) if not spool.state().finished]
        most = _MOST_HUB_READERS if any(part.hub for part in parts) else workers
        worthwhile = math.ceil(sum(parts[number].bytes for number in left) / PART_BYTES)
        size = max(min(workers, most, len(left), worthwhile), 1)
        for start in range(0, len(left), size):
            self._share(left[start : start + size], workers)

        self._ahead = 2 * size
        self._waiting = left[::-1] if size > 1 else []
        self._reading: dict[int, Future[None]] = {}
        self._pool = Pool(partial(_read, tokenizer), size)

    def done_with(self, number: int) -> bool:
        """Whether no reader has a part in hand, after a short wait. One that failed left it unfinished."""
        while self._waiting and self._waiting[-1] < number + self._ahead:
            following = self._waiting.pop()
            self._reading[following] = self._pool.submit(self.spools[following])

        if number in self._reading:
            if wait([self._reading[number]], timeout=0.5).not_done:
                return False
            self._reading.pop(number).result()
        return True

    def tokens_from(self, number: int) -> int:
        return sum(spool.state().tokens for spool in self.spools[number : number + self._ahead])

    def close(self) -> None:
        self._pool.close()

    def _share(self, together: Sequence[int], workers: int) -> None:
        """Divide the workers by size among parts that are read together. Too many is better than too few."""
        total = sum(self.spools[number].part.bytes for number in together)
        for number in together:
            spool = self.spools[number]
            share = math.ceil(workers * spool.part.bytes / total - 0.25)
            self.spools[number] = replace(spool, workers=max(share, 1))


def spooled_tokens(folder: Path) -> int:
    return sum(state.tokens for spool in (folder / SPOOLS).glob("*") if (state := _read_state(spool)))


def _name(part: InputPart, tokenizer: Tokenizer) -> str:
    content = [given.entry.model_dump() for given in part.inputs]
    where = [part.first, part.file.number, part.start]
    return fingerprint_of(FORMAT_VERSION, tokenizer.fingerprint, content, where)


def _read_state(spool: Path) -> Spooled | None:
    with suppress(OSError, ValueError):
        return Spooled.model_validate_json((spool / _STATE).read_bytes())
    return None


def _read(tokenizer: Tokenizer, spool: Spool) -> None:
    # The parent goes on from here when the part's turn comes. So faults are reported in the input's order,
    # and by the process that knows how many records lie before them.
    with suppress(InputError, OSError):
        for _ in spool.fill(tokenizer):
            pass
