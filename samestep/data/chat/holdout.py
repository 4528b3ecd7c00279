"""Which examples validate: a source's last ones, less those that training has too."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from samestep.data.rows import Ids

# Examples handled at once. Rows are packed within a window, so changing this changes the rows.
WINDOW = 1 << 16

Hashes = NDArray[np.uint64]


def tail_size(examples: int, fraction: float) -> int:
    """At least one example where any is asked for, and never all."""
    return min(max(round(examples * fraction), 1), examples - 1) if fraction else 0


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
