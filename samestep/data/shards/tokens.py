"""Shards joined into one run of tokens, and the text rows cut from it."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

import numpy as np

from samestep.data.fingerprints import fingerprint_of
from samestep.data.rows import IGNORE, Ids, Rows
from samestep.data.shards.shard import Shard


class Tokens:
    """The tokens of several shards, end to end."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = tuple(shards)
        self._starts = [0, *accumulate(shard.layout.tokens for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, starts: Sequence[int], length: int) -> Ids:
        """`length` tokens from each of `starts`, across the ends of shards: [starts, length]."""
        tokens = np.empty((len(starts), length), np.int64)

        requests = defaultdict(list)
        for start, rest in zip(starts, tokens, strict=True):
            while len(rest):
                number = bisect_right(self._starts, start) - 1
                count = min(len(rest), self._starts[number + 1] - start)
                requests[number].append((start - self._starts[number], rest[:count]))
                start, rest = start + count, rest[count:]

        for number, wanted in requests.items():
            self.shards[number].copy(wanted)
        return tokens


@dataclass(frozen=True)
class TextRows:
    """Row n is `seq_len + 1` tokens from `n * seq_len` of a stretch. Too short a stretch is one padded row."""

    name: str
    tokens: Tokens
    stretch: range
    seq_len: int

    @property
    def fingerprint(self) -> str:
        hashes = [shard.hash for shard in self.tokens.shards]
        return fingerprint_of(hashes, self.stretch.start, len(self), self.seq_len)

    def __len__(self) -> int:
        return max(1, (len(self.stretch) - 1) // self.seq_len)

    def read(self, indices: Ids) -> Rows:
        numbers = range(len(self))
        starts = [self.stretch.start + numbers[index] * self.seq_len for index in indices]
        length = min(self.seq_len, len(self.stretch) - 1)
        tokens = self.tokens.read(starts, length + 1)

        shape = (len(starts), self.seq_len)
        input_ids, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
        input_ids[:, :length], targets[:, :length] = tokens[:, :-1], tokens[:, 1:]
        positions = np.concatenate([np.arange(length), np.arange(self.seq_len - length)])
        return Rows(input_ids, targets, np.tile(positions, (len(starts), 1)), np.full(len(starts), length))


def tail_length(tokens: int, fraction: float) -> int:
    """How many tokens a fraction holds out. It rounds up, as nanoGPT's split does."""
    return math.ceil(tokens * Fraction(str(fraction)))
