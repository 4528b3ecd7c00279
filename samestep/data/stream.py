"""The endless stream of training rows. Row n is a function of n, so a run's place in it is one integer."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from samestep.data.fingerprints import fingerprint_of
from samestep.data.rows import Ids, Rows, RowSource
from samestep.data.shuffle import shuffled


class RowStream:
    """Sources mixed into one sequence of rows. An epoch is as many rows as they hold together.

    With `weights`, each source supplies its share of any stretch of rows, and goes through epochs of its
    own. Without, an epoch holds every row once: the sources evenly interleaved, or, unshuffled, in turn.
    """

    def __init__(
        self,
        sources: Sequence[RowSource],
        weights: Sequence[float] | None = None,
        *,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        self.sources = tuple(sources)
        self._sizes = [len(source) for source in sources]
        self._seed = seed
        self._shuffle = shuffle
        self._in_turn = weights is None and not shuffle and len(sources) > 1
        self.rows_per_epoch = sum(self._sizes)

        # By way of the decimal text, so that 0.1 and 0.3 mix exactly as 1 and 3 do.
        parts = [Fraction(str(part)) for part in weights or self._sizes]
        total = sum(parts)
        self.shares = tuple(part / total for part in parts)

    @property
    def fingerprint(self) -> str:
        """Identifies the rows and their mix, by content. The seed is no part of it."""
        rows = [source.fingerprint for source in self.sources]
        return fingerprint_of(rows, [str(share) for share in self.shares], self._shuffle, self._in_turn)

    @property
    def notes(self) -> list[str]:
        """The mix, to tell the user, where there is one."""
        shares = zip(self.sources, self.shares, strict=True)
        told = ", ".join(f"{source.name} {float(share):.1%}" for source, share in shares)
        return [f"shares of the rows: {told}"] if len(self.sources) > 1 else []

    def read(self, positions: Ids) -> Rows:
        """The rows at `positions`, in that order. Safe to call from any thread."""
        owners, draws = self._deal(positions)
        if not len(owners):
            return self.sources[0].read(draws)

        parts = [self._draw(owner, draws[owners == owner]) for owner in np.unique(owners).tolist()]
        if len(parts) == 1:
            return parts[0]
        return Rows.joined(parts)[np.argsort(np.argsort(owners, kind="stable"))]

    def source_names(self, positions: Ids) -> list[str]:
        """The name of the source that supplies each position."""
        return [self.sources[owner].name for owner in self._deal(positions)[0]]

    def _draw(self, owner: int, draws: Ids) -> Rows:
        size = self._sizes[owner]
        indices = shuffled(draws, size, f"{self._seed}/{owner}") if self._shuffle else draws % size
        return self.sources[owner].read(indices)

    def _deal(self, positions: Ids) -> tuple[Ids, Ids]:
        """Each position's source, and its number among the draws from that source."""
        positions = np.asarray(positions, np.int64)
        if self._in_turn:
            starts = np.cumsum([0, *self._sizes])
            places = positions % self.rows_per_epoch
            owners = np.searchsorted(starts, places, side="right") - 1
            return owners, places - starts[owners]

        owners, draws = np.empty_like(positions), np.empty_like(positions)
        dealt = _interleaved(self.shares, np.arange(len(positions)), positions)
        for owner, (slots, numbers) in enumerate(dealt):
            owners[slots], draws[slots] = owner, numbers
        return owners, draws


def _interleaved(shares: Sequence[Fraction], slots: Ids, draws: Ids) -> Iterator[tuple[Ids, Ids]]:
    """For each share in turn, the slots whose draws fall to it, and those draws renumbered from 0.

    Of the first n draws, the first half of the shares takes its due, rounded; each half is then divided
    likewise. So no share is ever off by more than half a row for each halving.
    """
    if len(shares) == 1:
        yield slots, draws
        return

    half = len(shares) // 2
    over, under = (sum(shares[:half], Fraction()) / sum(shares)).as_integer_ratio()

    def due(counts: Ids) -> Ids:
        # Python's integers, since the product can pass 64 bits.
        return np.array([(2 * count * over + under) // (2 * under) for count in counts.tolist()], np.int64)

    taken = due(draws)
    first = due(draws + 1) > taken
    yield from _interleaved(shares[:half], slots[first], taken[first])
    yield from _interleaved(shares[half:], slots[~first], (draws - taken)[~first])
