"""Sets of whole numbers, held as ranges so that a set of most of a corpus's tokens is small."""

import numpy as np

from samestep.data.rows import Ids

Spans = Ids  # [ranges, 2]: each one's start and stop. No two overlap.


def spans_of(starts: Ids, length: int) -> Spans:
    return np.stack([starts, starts + length], axis=1)


def size_of(spans: Spans) -> int:
    return int((spans[:, 1] - spans[:, 0]).sum())


def within(spans: Spans, start: int, stop: int) -> Spans:
    clipped = spans.clip(start, stop)
    return clipped[clipped[:, 0] < clipped[:, 1]]


def gaps(spans: Spans, start: int, stop: int) -> Spans:
    """The numbers from `start` to `stop` that are in none of `spans`, in order."""
    edges = np.sort(within(spans, start, stop), axis=None)
    return within(np.concatenate([[start], edges, [stop]]).reshape(-1, 2), start, stop)


def numbers_in(spans: Spans) -> Ids:
    lengths = spans[:, 1] - spans[:, 0]
    return np.arange(lengths.sum()) + np.repeat(spans[:, 1] - np.cumsum(lengths), lengths)


class Joined:
    """Spans laid end to end, so that their numbers are counted from 0."""

    def __init__(self, spans: Spans) -> None:
        self._starts = spans[:, 0]
        self._edges = np.concatenate([[0], np.cumsum(spans[:, 1] - spans[:, 0])])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def pieces(self, wanted: Spans) -> tuple[Spans, Ids]:
        """The spans that hold the numbers so counted, in order, and which of `wanted` each belongs to."""
        first = np.searchsorted(self._edges, wanted[:, 0], side="right") - 1
        end = np.searchsorted(self._edges, wanted[:, 1])
        owners = np.repeat(np.arange(len(wanted)), end - first)

        touched = numbers_in(np.stack([first, end], axis=1))[:, None]
        pieces = wanted[owners].clip(self._edges[touched], self._edges[touched + 1])
        return pieces - self._edges[touched] + self._starts[touched], owners
