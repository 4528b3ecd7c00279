"""Shards joined into one run of tokens."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from samestep.data.rows import Ids
from samestep.data.shards.shard import Shard
from samestep.data.shards.streaming import copy_together


@dataclass(frozen=True)
class Stretch:
    """The tokens of a shard from `start` up to `stop`."""

    shard: Shard
    start: int
    stop: int


class Tokens:
    """Stretches of shards, end to end."""

    def __init__(self, stretches: Sequence[Stretch] = ()) -> None:
        self.stretches = tuple(stretch for stretch in stretches if stretch.stop > stretch.start)
        self._starts = [0, *accumulate(stretch.stop - stretch.start for stretch in self.stretches)]

    @classmethod
    def of(cls, shards: Sequence[Shard]) -> "Tokens":
        return cls([Stretch(shard, 0, shard.header.tokens) for shard in shards])

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def identity(self) -> list[tuple[str, int, int]]:
        """The same for the same tokens, wherever their files lie."""
        return [(stretch.shard.hash, stretch.start, stretch.stop) for stretch in self.stretches]

    def cut(self, start: int, stop: int) -> "Tokens":
        return Tokens(
            [
                Stretch(old.shard, old.start + max(0, start - at), min(old.stop, old.start + stop - at))
                for old, at in zip(self.stretches, self._starts, strict=False)
            ]
        )

    def shared_with(self, other: "Tokens") -> Path | str | None:
        """A shard of which both hold some of the same tokens. A copy of a shard counts as that shard."""
        theirs = defaultdict(list)
        for stretch in other.stretches:
            theirs[stretch.shard.hash].append(stretch)

        for ours in self.stretches:
            if any(ours.start < their.stop and their.start < ours.stop for their in theirs[ours.shard.hash]):
                return path if isinstance(path := ours.shard.path, Path) else str(path)
        return None

    def read(self, starts: Sequence[int], length: int) -> Ids:
        """`length` tokens from each of `starts`, across the ends of shards: [starts, length]."""
        tokens = np.empty((len(starts), length), np.int64)

        requests = defaultdict(list)
        for start, rest in zip(starts, tokens, strict=True):
            while len(rest):
                number = bisect_right(self._starts, start) - 1
                count = min(len(rest), self._starts[number + 1] - start)
                requests[number].append(
                    (self.stretches[number].start + start - self._starts[number], rest[:count])
                )
                start, rest = start + count, rest[count:]

        copy_together([(self.stretches[number].shard, wanted) for number, wanted in requests.items()])
        return tokens
