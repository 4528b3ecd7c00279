"""What became of a source's examples: a count for each reason, and where it first applied."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A template's error can quote the data, so reasons are not bounded by themselves.
_MOST_REASONS = 50


class Place(NamedTuple):
    """Where a record lies, without a path: the cache outlives a file's name."""

    file: int | None  # among the source's files; None on the Hub
    within: str  # what follows the file's name in a message


@dataclass
class Tally:
    reasons: dict[str, list] = field(default_factory=dict)  # a count, then the fields of the first place

    def add(self, reason: str, place: Place) -> None:
        if reason not in self.reasons and len(self.reasons) >= _MOST_REASONS:
            reason = reason.partition(" (")[0]
        self.reasons.setdefault(reason, [0, *place])[0] += 1

    def include(self, later: "Tally") -> None:
        for reason, (count, *place) in later.reasons.items():
            self.reasons.setdefault(reason, [0, *place])[0] += count

    def lines(self, labels: Sequence[str]) -> Iterator[str]:
        """A phrase for each reason. `labels` are the names of the source's files."""
        for reason, (count, file, within) in self.reasons.items():
            yield f"{count:,} {reason} (first at {'' if file is None else labels[file]}{within})"
