"""Rows of whole examples: which examples are packed together, and how."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.data.chat.cache import Examples, cached
from samestep.data.fingerprints import fingerprint_of
from samestep.data.rows import IGNORE, Ids, Rows

# Examples handled at once. Rows are packed within a window, so changing this changes the rows.
WINDOW = 1 << 16

Hashes = NDArray[np.uint64]


class PackedRows:
    """A `RowSource`."""

    def __init__(self, name: str, examples: Examples, windows: Iterable[Ids], key: Any, seq_len: int) -> None:
        """`windows` are the indices of the examples to use, in groups that are packed apart to bound memory.

        `key` identifies them. They are read only if the cache has no rows for it.
        """
        self.name = name
        self.fingerprint = fingerprint_of("rows", examples.fingerprint, key, seq_len)
        self.examples = examples
        self.seq_len = seq_len

        entry = cached(self.fingerprint, lambda folder: self._write(folder, windows))
        self.members = entry.array("members.bin", "<i8")  # the examples of each row in turn
        self.edges = entry.array("edges.bin", "<i8")  # [rows + 1]: where each row starts in the members
        self.example_count = len(self.members)
        self.token_count: int = entry.facts["tokens"]
        self.trained_count: int = entry.facts["trained"]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def read(self, indices: Ids) -> Rows:
        shape = len(indices), self.seq_len
        rows = Rows(
            input_ids=np.zeros(shape, np.int64),
            targets=np.full(shape, IGNORE, np.int64),
            position_ids=np.empty(shape, np.int64),
            lengths=np.empty(len(indices), np.int64),
        )
        positions = np.arange(self.seq_len)

        for row, index in enumerate(indices):
            end = 0
            for member in self.members[self.edges[index] : self.edges[index + 1]]:
                example = self.examples[member]
                ids = example.ids.astype(np.int64)
                start, end = end, end + len(ids)
                rows.input_ids[row, start:end] = ids
                rows.targets[row, start : end - 1] = np.where(example.trained, ids, IGNORE)[1:]
                rows.position_ids[row, start:end] = positions[: len(ids)]
                if restart := example.restart:
                    rows.position_ids[row, start + restart : end] -= restart
            rows.position_ids[row, end:] = positions[: self.seq_len - end]
            rows.lengths[row] = end
        return rows

    def _write(self, folder: Path, windows: Iterable[Ids]) -> dict[str, Any]:
        count = tokens = trained = 0
        with (folder / "members.bin").open("wb") as members, (folder / "edges.bin").open("wb") as edges:
            edges.write(bytes(8))
            for window in windows:
                lengths = self.examples.lengths(window)
                tokens += int(lengths.sum())
                trained += int(self.examples.trained_counts[window].sum())
                for row in pack(lengths.tolist(), self.seq_len):
                    count += len(row)
                    members.write(window[row].astype("<i8").tobytes())
                    edges.write(count.to_bytes(8, "little"))
        return {"tokens": tokens, "trained": trained}


def windows(start: int, stop: int) -> Iterator[Ids]:
    """The range, in parts of even size: a short last one would pack badly."""
    count = -(-(stop - start) // WINDOW)
    for part in range(count):
        yield np.arange(*(start + (stop - start) * edge // count for edge in (part, part + 1)))


def unseen(hashes: Hashes, start: int, training: Sequence[Hashes]) -> Iterator[Ids]:
    """The windows from `start` on, without the examples that are in `training`."""
    for window in windows(start, len(hashes)):
        distinct, which = np.unique(hashes[window], return_inverse=True)
        seen = np.zeros(len(distinct), bool)
        for source in training:
            for first in range(0, len(source), WINDOW):
                trained = source[first : first + WINDOW]
                places = np.searchsorted(distinct, trained).clip(max=len(distinct) - 1)
                seen[places[distinct[places] == trained]] = True
        yield window[~seen[which]]


def pack(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """Group the indices of `lengths`, each from 1 to `seq_len`, into rows of at most `seq_len` tokens.

    Each row starts with the longest example left, and takes the set of others that fits the rest best
    (Gupta and Ho's minimum bin slack). Placing one example at a time would leave a gap of half the shortest
    example in most rows.
    """
    waiting: defaultdict[int, deque[int]] = defaultdict(deque)
    for index, length in enumerate(lengths):
        waiting[length].append(index)
    sizes = sorted(waiting)

    rows = []
    while sizes:
        longest = sizes[-1]
        pattern = _best_fit(seq_len - longest, sizes, waiting)
        pattern = {longest: pattern.pop(longest, 0) + 1, **pattern}

        for _ in range(min(len(waiting[size]) // count for size, count in pattern.items())):
            rows.append([waiting[size].popleft() for size, count in pattern.items() for _ in range(count)])
        for size in pattern:
            if not waiting[size]:
                del sizes[bisect_right(sizes, size) - 1]

    # Back to the order of the file, near enough, so that the first rows are not all of long examples.
    return [sorted(row) for row in sorted(rows)]


def _best_fit(room: int, sizes: list[int], waiting: Mapping[int, deque[int]]) -> dict[int, int]:
    """How many examples of each size come nearest to filling `room`, beside one of the longest."""
    within_room = (2 << room) - 1
    totals = 1  # bit n is set when some of the examples tried add up to n
    tried: list[tuple[int, int]] = []  # a size, and the totals before it

    # Long examples go first, to keep the short ones for the gaps that nothing else fills.
    for position in reversed(range(bisect_right(sizes, room))):
        size = sizes[position]
        for _ in range(min(len(waiting[size]) - (size == sizes[-1]), room // size)):
            tried.append((size, totals))
            totals |= (totals << size) & within_room
        if totals >> room:
            break

    chosen: dict[int, int] = {}
    total = totals.bit_length() - 1
    for size, before in reversed(tried):
        if not before >> total & 1:
            chosen[size] = chosen.get(size, 0) + 1
            total -= size
    return chosen
