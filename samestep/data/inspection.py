"""The rows of a recipe, as training will read them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np

from samestep.config.loading import Overrides, RecipeLike, load_recipe
from samestep.data.corpus import Corpus, open_corpus
from samestep.data.rows import IGNORE
from samestep.data.tokenizers import Tokenizer
from samestep.errors import InputError

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class InspectedRow:
    position: int
    """The row's number in the run, from 0."""
    source: str
    input_ids: list[int]
    position_ids: list[int]
    targets: list[int]
    """The token to predict at each position, or -100."""
    length: int
    """The inputs that are not padding."""
    _tokenizer: Tokenizer = field(repr=False, compare=False)

    def examples(self) -> Iterator[list[tuple[str, bool]]]:
        """Each example as stretches of text, with whether each is trained. A text row is one example."""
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
    _corpus: Corpus = field(repr=False, compare=False)

    def __iter__(self) -> Iterator[InspectedRow]:
        stream = self._corpus.train
        for first in range(0, self.rows, _ROWS_AT_ONCE):
            positions = np.arange(first, min(first + _ROWS_AT_ONCE, self.rows))
            rows = stream.read(positions)
            for index, source in enumerate(stream.source_names(positions)):
                yield InspectedRow(
                    first + index,
                    source,
                    rows.input_ids[index].tolist(),
                    rows.position_ids[index].tolist(),
                    rows.targets[index].tolist(),
                    int(rows.lengths[index]),
                    self._corpus.tokenizer,
                )


def inspect(recipe: RecipeLike = None, overrides: Overrides = (), *, rows: int | None = 3) -> Inspection:
    """The first `rows` of a recipe's first epoch, or all of them for None, in training's order."""
    if rows is not None and rows < 0:
        raise InputError(f"rows: should be 0 or more, not {rows}.")
    corpus = open_corpus(load_recipe(recipe, overrides))
    epoch = corpus.train.rows_per_epoch
    return Inspection(epoch if rows is None else min(rows, epoch), epoch, list(corpus.notes), corpus)
