"""What became of a source's examples: a count for each reason, and where it first applied."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A template's error can quote the data, so the reasons of one kind are not bounded by themselves.
_MOST_REASONS = 50


class Location(NamedTuple):
    """Where a record lies, without a path: the cache outlives a file's name."""

    file: int | None  # among the source's files; None on the Hub
    within: str  # what follows the file's name in a message


@dataclass
class Tally:
    reasons: dict[str, list] = field(default_factory=dict)  # a count, then the fields of the first place

    def add(self, reason: str, place: Location) -> None:
        if reason not in self.reasons:
            kind = reason.partition(" (")[0]
            if sum(known.startswith(kind) for known in self.reasons) >= _MOST_REASONS:
                reason = kind
        self.reasons.setdefault(reason, [0, *place])[0] += 1

    def include(self, later: "Tally") -> None:
        for reason, (count, *place) in later.reasons.items():
            self.reasons.setdefault(reason, [0, *place])[0] += count

    def lines(self, labels: Sequence[str]) -> Iterator[str]:
        """`labels` name the source's files. Reasons of a kind share a phrase if they count alike."""
        details: dict[tuple[str, str], list[str]] = {}
        for reason, (count, file, within) in self.reasons.items():
            kind, _, detail = reason.partition(" (")
            place = f"{'' if file is None else labels[file]}{within}"
            details.setdefault((f"{count:,} {kind}", place), []).extend([detail[:-1]] if detail else [])
        for (counted, place), found in details.items():
            yield counted + (f" ({'; '.join(found)})" if found else "") + f" (first at {place})"
