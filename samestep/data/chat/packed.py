"""Rows of whole examples."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.chat.cache import cached
from samestep.data.chat.examples import Examples
from samestep.data.chat.packing import pack
from samestep.data.fingerprints import fingerprint_of
from samestep.data.rows import IGNORE, Ids, Rows


class PackedRows:
    """A `RowSource`."""

    def __init__(self, name: str, examples: Examples, windows: Iterable[Ids], key: Any, seq_len: int) -> None:
        """`windows` are the indices of the examples to use, in groups that are packed apart to bound memory.

        `key` identifies them. They are read only if the cache has no rows for it.
        """
        self.name = name
        self.fingerprint = fingerprint_of("rows", examples.fingerprint, key, seq_len)
        self._examples = examples
        self._seq_len = seq_len

        entry = cached(self.fingerprint, lambda folder: self._write(folder, windows))
        self._members = entry.array("members.bin", "<i8")  # the examples of each row in turn
        self._edges = entry.array("edges.bin", "<i8")  # [rows + 1]: where each row starts in the members
        self.example_count = len(self._members)
        self.token_count: int = entry.facts["tokens"]
        self.trained_count: int = entry.facts["trained"]

    def __len__(self) -> int:
        return len(self._edges) - 1

    def read(self, indices: Ids) -> Rows:
        shape = len(indices), self._seq_len
        rows = Rows(
            input_ids=np.zeros(shape, np.int64),
            targets=np.full(shape, IGNORE, np.int64),
            position_ids=np.empty(shape, np.int64),
            lengths=np.empty(len(indices), np.int64),
        )
        positions = np.arange(self._seq_len)

        for row, index in enumerate(indices):
            end = 0
            for member in self._members[self._edges[index] : self._edges[index + 1]]:
                example = self._examples[member]
                ids = example.ids.astype(np.int64)
                start, end = end, end + len(ids)
                rows.input_ids[row, start:end] = ids
                rows.targets[row, start : end - 1] = np.where(example.trained, ids, IGNORE)[1:]
                rows.position_ids[row, start:end] = positions[: len(ids)]
            rows.position_ids[row, end:] = positions[: self._seq_len - end]
            rows.lengths[row] = end
        return rows

    def _write(self, folder: Path, windows: Iterable[Ids]) -> dict[str, Any]:
        count = tokens = trained = 0
        with (folder / "members.bin").open("wb") as members, (folder / "edges.bin").open("wb") as edges:
            edges.write(bytes(8))
            for window in windows:
                lengths = self._examples.lengths(window)
                tokens += int(lengths.sum())
                trained += int(self._examples.trained_counts[window].sum())
                for row in pack(lengths.tolist(), self._seq_len):
                    count += len(row)
                    members.write(window[row].astype("<i8").tobytes())
                    edges.write(count.to_bytes(8, "little"))
        return {"tokens": tokens, "trained": trained}
