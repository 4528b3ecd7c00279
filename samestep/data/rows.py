"""Rows: what the data layer hands to a model."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

IGNORE = -100
Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Rows:
    """Equal-length rows of tokens.

    A position of 0 starts a new example, which sees nothing before it. Padding comes last in a row, as
    examples of its own with ignored targets.
    """

    input_ids: Ids  # [rows, seq_len]
    targets: Ids  # [rows, seq_len]: the token to predict at each position, or IGNORE
    position_ids: Ids  # [rows, seq_len]
    lengths: Ids  # [rows]: inputs that are not padding

    def __len__(self) -> int:
        return len(self.input_ids)

    def __getitem__(self, chosen: slice | Ids) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


class RowSource(Protocol):
    """One source's rows, in their stored order."""

    @property
    def name(self) -> str:
        """A short label for metrics, with no folder in it."""

    @property
    def fingerprint(self) -> str:
        """Identifies the rows by content, wherever their files lie."""

    def __len__(self) -> int: ...

    def read(self, indices: Ids) -> Rows:
        """The rows at `indices`, in that order. Safe to call from any thread."""
