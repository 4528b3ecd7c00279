"""Rows cut from the tokens of one or more sources, whole or without those that an epoch has read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from samestep.data.fingerprints import fingerprint_of
from samestep.data.rows import IGNORE, Ids, Rows
from samestep.data.shards.tokens import Tokens
from samestep.data.spans import Joined, Spans, gaps, size_of, spans_of, within
from samestep.data.text.sources import Splits


@dataclass(frozen=True)
class SourceTokens:
    """The tokens that one source gives to training, or to validation."""

    splits: Splits
    tokens: Tokens
    copy: int = 0  # how often the same tokens come earlier in the mix

    @property
    def name(self) -> str:
        return self.splits.source.name

    @cached_property
    def key(self) -> str:
        return fingerprint_of(self.tokens.identity, self.copy)


@dataclass(frozen=True)
class TextRows:
    """Row n is `seq_len + 1` tokens from `n * seq_len`. Fewer tokens than that are one padded row.

    They are `ResumableRows`, which count a token as read once it has been a target.
    """

    name: str
    tokens: Tokens
    seq_len: int
    sources: tuple[SourceTokens, ...] = ()
    separator: int | None = None  # positions restart at it
    targets: Joined | None = None  # the tokens to train, if not all

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.tokens.identity, self.seq_len)

    @property
    def names(self) -> dict[str, str]:
        return {source.key: source.name for source in self.sources}

    def __len__(self) -> int:
        if self.targets is None:
            return max(1, (len(self.tokens) - 1) // self.seq_len)
        return len(self.targets) // self.seq_len

    def read(self, indices: Ids) -> Rows:
        rows, seams = (self._in_order(indices), False) if self.targets is None else self._stitched(indices)
        if self.separator is None:
            return rows

        places = np.arange(self.seq_len)
        is_separator = (rows.input_ids == self.separator) & (places < rows.lengths[:, None])
        opens = is_separator | seams | (rows.position_ids == 0)
        return replace(rows, position_ids=places - np.maximum.accumulate(places * opens, axis=1))

    def origins(self, indices: Ids) -> list[str]:
        pieces, owners = self._pieces(spans_of(indices, 1))
        found: list[list[str]] = [[] for _ in indices]
        for source, start, stop in self._extents():
            for row in np.unique(owners[(pieces[:, 0] < stop) & (start < pieces[:, 1])]):
                found[row].append(source.name)
        return ["+".join(names) for names in found]

    def contents(self, rows: Spans) -> dict[str, Ids]:
        pieces, _ = self._pieces(rows)
        return {source.key: within(pieces, start, stop) - start for source, start, stop in self._extents()}

    def without(self, read: Mapping[str, Ids]) -> Self:
        spans = [read[source.key] + start for source, start, _ in self._extents() if source.key in read]
        return replace(self, targets=Joined(gaps(np.concatenate(spans), 1, len(self.tokens))))

    def share(self, key: str, read: Ids) -> float:
        return size_of(read) / next(len(source.tokens) for source in self.sources if source.key == key)

    def _extents(self) -> Iterator[tuple[SourceTokens, int, int]]:
        start = 0
        for source in self.sources:
            yield source, start, (start := start + len(source.tokens))

    def _pieces(self, rows: Spans) -> tuple[Spans, Ids]:
        """Where the targets of these runs of rows lie in the tokens, and the run of each piece."""
        targets = Joined(np.array([[1, len(self.tokens)]])) if self.targets is None else self.targets
        return targets.pieces(rows * self.seq_len)

    def _in_order(self, indices: Ids) -> Rows:
        numbers = range(len(self))
        starts = [numbers[index] * self.seq_len for index in indices]
        length = min(self.seq_len, len(self.tokens) - 1)
        tokens = self.tokens.read(starts, length + 1)

        shape = (len(starts), self.seq_len)
        input_ids, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
        input_ids[:, :length], targets[:, :length] = tokens[:, :-1], tokens[:, 1:]
        positions = np.concatenate([np.arange(length), np.arange(self.seq_len - length)])
        return Rows(input_ids, targets, np.tile(positions, (len(starts), 1)), np.full(len(starts), length))

    def _stitched(self, indices: Ids) -> tuple[Rows, np.ndarray]:
        """The rows, and where each piece begins. Every target is the token that truly follows its input."""
        pieces, _ = self._pieces(spans_of(indices, 1))
        lengths = pieces[:, 1] - pieces[:, 0]
        offsets = np.cumsum(lengths) - lengths

        shape = len(indices), self.seq_len
        inputs, targets, seams = np.empty(shape, np.int64), np.empty(shape, np.int64), np.zeros(shape, bool)
        seams.flat[offsets] = True
        for length in np.unique(lengths).tolist():
            tokens = self.tokens.read((pieces[lengths == length, 0] - 1).tolist(), length + 1)
            places = offsets[lengths == length, None] + np.arange(length)
            inputs.flat[places], targets.flat[places] = tokens[:, :-1], tokens[:, 1:]

        positions = np.tile(np.arange(self.seq_len), (len(indices), 1))
        return Rows(inputs, targets, positions, np.full(len(indices), self.seq_len)), seams
