"""Where each source stands, so that a new mix or row length goes on from there.

While a source's rows are cut alike, its cursor is a count of draws. When they are cut otherwise, what is
unread of its epoch is cut into rows first, and whole epochs follow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from samestep.data.rows import Ids, Rows, RowSource
from samestep.data.shuffle import first_drawn, order
from samestep.data.spans import Spans
from samestep.data.stream import Mix, gathered


class ResumableRows(RowSource, Protocol):
    """Rows that can say what they hold, in terms that do not depend on how they are cut."""

    @property
    def names(self) -> Mapping[str, str]:
        """The name of each source that they hold, by a key that is the same in every phase."""

    def origins(self, indices: Ids) -> list[str]:
        """The name of each row's source."""

    def contents(self, rows: Spans) -> dict[str, Ids]:
        """What these rows hold of each source. Two such arrays may be concatenated."""

    def without(self, read: Mapping[str, Ids]) -> Self:
        """Rows of all but these contents."""

    def share(self, key: str, read: Ids) -> float:
        """How much of a source these contents are."""


@dataclass(frozen=True, eq=False)
class Cursor:
    rows: ResumableRows
    order_key: str | None  # None if unshuffled
    read_before: Mapping[str, Ids] = field(default_factory=dict)  # of the epoch that it took over
    drawn: int = 0
    waits: bool = False  # at the end of an epoch that the rest of its unweighted mix has yet to finish

    @cached_property
    def rest(self) -> ResumableRows | None:
        """What it has to read before its first whole epoch."""
        return self.rows.without(self.read_before) if self.read_before else None

    @property
    def left(self) -> int:
        """Rows until the end of its epoch."""
        if self.waits or (self.read_before and self.drawn == self._rest_rows == 0):
            return 0
        rows, _, draw = self._stage(self.drawn)
        return len(rows) - draw % len(rows)

    def read(self, draws: Ids) -> Rows:
        def read_stage(_: int, draws: Ids) -> Rows:
            rows, indices = self._located(draws)
            return rows.read(indices)

        return gathered((draws + self.drawn >= self._rest_rows).astype(np.int64), draws, read_stage)

    def origin(self, draw: int) -> str:
        rows, indices = self._located(np.array([draw]))
        return rows.origins(indices)[0]

    @cached_property
    def read_so_far(self) -> dict[str, Ids]:
        """What its epoch has read of each source, without those of which it has read nothing."""
        if self.waits and not self.drawn:
            return dict(self.read_before)

        rows, order_key, draw = self._stage(self.drawn - self.waits)
        drawn = np.array([[0, len(rows)]]) if self.waits else first_drawn(draw, len(rows), order_key)
        found = rows.contents(drawn)
        if rows is self.rest:
            found |= {key: np.concatenate([read, found[key]]) for key, read in self.read_before.items()}
        return {key: read for key, read in found.items() if len(read)}

    def passes(self, key: str) -> float:
        """Over one of its sources, since the start of the epoch that it took over."""
        epochs = (self.drawn - self._rest_rows) // len(self.rows) + bool(self.read_before)
        read = self.read_so_far.get(key)
        whole = 0 if self.drawn < self._rest_rows else epochs
        return whole + (0 if read is None else self.rows.share(key, read))

    @property
    def _rest_rows(self) -> int:
        return 0 if self.rest is None else len(self.rest)

    def _stage(self, draw: int) -> tuple[ResumableRows, str | None, int]:
        """The rows that a draw takes from, the key of their order, and the draw's number among theirs."""
        if self.rest is not None and draw < len(self.rest):
            return self.rest, self.order_key and f"{self.order_key}/rest", draw
        return self.rows, self.order_key, draw - self._rest_rows

    def _located(self, draws: Ids) -> tuple[ResumableRows, Ids]:
        """For draws of one stage, counted from where it stands."""
        rows, key, first = self._stage(self.drawn + int(draws[0]))
        return rows, order(draws - draws[0] + first, len(rows), key)


Cursors = Mapping[str, Cursor]  # by the key of a source; sources that are read as one run share theirs


def resumed(rows: ResumableRows, cursors: Cursors, order_key: str | None) -> Cursor:
    """A cursor on `rows` that goes on where each of their sources was."""
    known = {key: cursors[key] for key in rows.names if key in cursors}
    if len(known) == len(rows.names) and len(set(known.values())) == 1:
        [last] = set(known.values())
        if (last.rows.fingerprint, list(last.rows.names)) == (rows.fingerprint, list(rows.names)):
            return replace(last, rows=rows)

    read = {key: cursor.read_so_far[key] for key, cursor in known.items() if key in cursor.read_so_far}
    return Cursor(rows, order_key, read)


@dataclass(frozen=True)
class CursorStream:
    """A mix of sources, each from where it stands. Its row 0 is the mix's row `offset`."""

    cursors: Sequence[Cursor]
    mix: Mix
    offset: int = 0

    def read(self, positions: Ids) -> Rows:
        if not len(positions):
            return self.cursors[0].rows.read(positions)
        owners, draws = self.mix.deal(positions + self.offset)
        return gathered(owners, draws, lambda owner, draws: self.cursors[owner].read(draws))

    def origins(self, positions: Ids) -> list[str]:
        owners, draws = self.mix.deal(positions + self.offset)
        return [self.cursors[owner].origin(draw) for owner, draw in zip(owners, draws.tolist(), strict=True)]

    def after(self, rows: int) -> list[Cursor]:
        """Where each source stands after that many rows."""
        end = self.offset + rows
        states = zip(self.cursors, self.mix.counts(end), self.mix.waiting(end), strict=True)
        return [replace(cursor, drawn=cursor.drawn + count, waits=waits) for cursor, count, waits in states]
