"""The rows of a recipe, as training will read them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from samestep.config import Overrides, RecipeLike, load_recipe
from samestep.data.phases import Phases, Skips, open_phases
from samestep.data.rows import IGNORE
from samestep.data.tokenizers import Tokenizer
from samestep.errors import InputError

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class InspectedRow:
    position: int
    """The row's number in the run, from 0. Rows that a rollback passed over count."""
    source: str
    """The name of its source, or of each that it runs across, joined by +."""
    input_ids: list[int]
    position_ids: list[int]
    targets: list[int]
    """The token to predict at each position, or -100."""
    length: int
    """The inputs that are not padding."""
    _tokenizer: Tokenizer = field(repr=False, compare=False)
    step: int = 1
    """The update that trains it, from 1."""

    def examples(self) -> Iterator[list[tuple[str, bool]]]:
        """Each example as stretches of text, with whether each is trained."""
        starts = [index for index in range(self.length) if self.position_ids[index] == 0]
        for start, end in pairwise([*starts, self.length]):
            ids = self.input_ids[start:end]
            if self.targets[end - 1] != IGNORE:
                ids.append(self.targets[end - 1])
            trained = [False, *(target != IGNORE for target in self.targets[start:end])]
            yield list(self._stretches(ids, trained[: len(ids)]))

    def _stretches(self, ids: list[int], trained: list[bool]) -> Iterator[tuple[str, bool]]:
        # Decoded alone, a stretch could lose its first space, or half of a character.
        whole = self._tokenizer.decode(ids)
        tokens = shown = 0
        for is_trained, group in groupby(trained):
            tokens += len(list(group))
            opening = os.path.commonprefix([whole, self._tokenizer.decode(ids[:tokens])])  # noqa: RUF071
            end = max(shown, len(opening))
            yield whole[shown:end], is_trained
            shown = end


@dataclass(frozen=True)
class Inspection:
    """Iterate over it for the rows. They are read as they are asked for."""

    rows: int
    rows_per_epoch: int
    notes: list[str]
    """The counts: what each source holds, and what was cut or dropped."""
    _phases: Phases = field(repr=False, compare=False)
    _first_step: int = field(default=0, repr=False)
    _skips: Skips = field(default=(), repr=False)

    def __iter__(self) -> Iterator[InspectedRow]:
        step, left = self._first_step, self.rows
        while left:
            count = min(left, self._phases.at(step).recipe.rows_per_step)
            for first in range(0, count, _ROWS_AT_ONCE):
                yield from self._read(step, first, min(first + _ROWS_AT_ONCE, count))
            step, left = step + 1, left - count

    def _read(self, step: int, first: int, end: int) -> Iterator[InspectedRow]:
        phases, skips = self._phases, self._skips
        rows, position = phases.read(step, first, end, skips), phases.rows_before(step, skips) + first
        for index, source in enumerate(phases.origins(step, first, end, skips)):
            yield InspectedRow(
                position + index,
                source,
                rows.input_ids[index].tolist(),
                rows.position_ids[index].tolist(),
                rows.targets[index].tolist(),
                int(rows.lengths[index]),
                phases.corpus.tokenizer,
                step + 1,
            )


def inspect(
    recipe: RecipeLike = None, overrides: Overrides = (), *, rows: int | None = 3, step: int | None = None
) -> Inspection:
    """`inspect_rows` of a recipe."""
    return inspect_rows(open_phases(load_recipe(recipe, overrides)), rows, step)


def inspect_rows(phases: Phases, rows: int | None, step: int | None, skips: Skips = ()) -> Inspection:
    """The rows of update `step`, from 1, or else the first `rows` of the run."""
    if rows is not None and rows < 0:
        raise InputError(f"rows: should be 0 or more, not {rows}.")
    if step is not None and not 1 <= step <= phases.steps:
        raise InputError(f"step: the run's updates are 1 to {phases.steps}, so there is no step {step}.")

    notes = [
        f"from step {phase.start} on: {note}" if phase.start else note
        for phase in phases
        for note in phase.notes
    ]
    if step is None:
        epoch = phases.at(0).rows_per_epoch
        most = phases.rows_before(phases.steps) if len(phases) > 1 else epoch
        return Inspection(most if rows is None else min(rows, most), epoch, notes, phases, 0, skips)

    phase = phases.at(step - 1)
    return Inspection(phase.recipe.rows_per_step, phase.rows_per_epoch, notes, phases, step - 1, skips)
