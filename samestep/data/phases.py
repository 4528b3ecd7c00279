"""The rows of every step of a run, through the changes of its mix, row length and batch."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

import numpy as np

from samestep.config import Recipe
from samestep.data.corpus import open_corpus
from samestep.data.cursors import Cursors, CursorStream, ResumableRows, resumed
from samestep.data.fetch import fetch_missing
from samestep.data.fingerprints import fingerprint_of
from samestep.data.mixed import apart, rows_per_epoch, together
from samestep.data.rows import Ids, Rows, RowSource
from samestep.data.sources import source_weights
from samestep.data.stream import Corpus, Mix, RowStream
from samestep.data.text.rows import TextRows
from samestep.data.text.split import TextPhases
from samestep.errors import InputError, prefixed

DEFAULT_STEPS = 1000

# Pairs of a step, from 0, and a number of rows: from that step on, the stream is that much further on.
Skips = Sequence[Sequence[int]]


class _Opener(Protocol):
    @property
    def first(self) -> Sequence[ResumableRows]: ...

    def later(self, recipe: Recipe) -> tuple[Sequence[ResumableRows], list[str]]:
        """The rows of the next phase, and notes on them."""


@dataclass(frozen=True)
class Phase:
    start: int  # the steps before it
    end: int  # the next one's start, or the run's length
    recipe: Recipe  # with this phase's keys in place, and no phases
    fingerprint: str  # of its rows, wherever the files lie; a later one's takes in its start and batch
    notes: Sequence[str]
    sources: Sequence[ResumableRows]

    @property
    def steps(self) -> int:
        return self.end - self.start

    @property
    def tokens(self) -> int:
        return self.steps * self.recipe.train.batch_tokens

    @property
    def rows_per_epoch(self) -> int:
        data = self.recipe.data
        return rows_per_epoch(data, list(map(len, self.sources)), source_weights(data.train))


class Phases:
    """A step is counted from 0, for the next update. The last phase goes on beyond the run's end."""

    def __init__(self, corpus: Corpus, phases: Sequence[Phase]) -> None:
        self.corpus = corpus  # the first phase's
        self.steps = phases[-1].end
        self._phases = phases
        self._starts = [phase.start for phase in phases]
        self._streams = cache(self._next_stream)
        self._stream(phases[-1].start, ())  # whatever must be worked out or packed is, before step 1

    def __iter__(self) -> Iterator[Phase]:
        return iter(self._phases)

    def __len__(self) -> int:
        return len(self._phases)

    def at(self, step: int) -> Phase:
        return self._phases[bisect_right(self._starts, step) - 1]

    def read(self, step: int, first: int, end: int, skips: Skips = ()) -> Rows:
        """Rows `first` to `end` of a step. Safe to call from any thread."""
        return self._stream(step, skips).read(self._positions(step, first, end, skips))

    def origins(self, step: int, first: int, end: int, skips: Skips = ()) -> list[str]:
        """The name of the source of each of those rows."""
        return self._stream(step, skips).origins(self._positions(step, first, end, skips))

    def rows_before(self, step: int, skips: Skips = ()) -> int:
        """Those that were trained or passed over before a step's first, in all phases."""
        return sum(self._counts(step, skips))

    def tokens_after(self, steps: int) -> int:
        return sum(taken * phase.recipe.train.batch_tokens for phase, taken in self._taken(steps))

    def epochs_after(self, steps: int) -> float:
        """Each phase counts in epochs of its own mix."""
        return sum(n * phase.recipe.rows_per_step / phase.rows_per_epoch for phase, n in self._taken(steps))

    def passes(self, phase: Phase) -> dict[str, float]:
        """How often a phase reads each of its sources, by name."""
        stream = self._stream(phase.start, ())
        found = {}
        for begun, ended in zip(
            stream.after(0), stream.after(phase.steps * phase.recipe.rows_per_step), strict=True
        ):
            names, epochs = begun.rows.names, (ended.drawn - begun.drawn) / len(begun.rows)
            for key, name in names.items():
                found[name] = epochs if len(names) == 1 else ended.passes(key) - begun.passes(key)
        return found

    def _taken(self, steps: int) -> Iterator[tuple[Phase, int]]:
        """The phases up to that of step `steps`, with how many of the earlier steps are in each."""
        begun = self._phases[: bisect_right(self._starts, steps)]
        for phase in begun:
            yield phase, (steps if phase is begun[-1] else phase.end) - phase.start

    def _counts(self, step: int, skips: Skips) -> list[int]:
        """How far each phase's stream is moved on before the first row of `step`."""
        counts = [taken * phase.recipe.rows_per_step for phase, taken in self._taken(step)]
        for since, rows in skips:
            if since <= step:
                counts[bisect_right(self._starts, since) - 1] += rows
        return counts

    def _positions(self, step: int, first: int, end: int, skips: Skips) -> Ids:
        return np.arange(first, end, dtype=np.int64) + self._counts(step, skips)[-1]

    def _stream(self, step: int, skips: Skips) -> CursorStream:
        counts = tuple(self._counts(step, skips))
        # In order, so that none has to recurse.
        return [self._streams(counts[:earlier]) for earlier in range(len(counts))][-1][0]

    def _next_stream(self, counts: tuple[int, ...]) -> tuple[CursorStream, Cursors]:
        """The stream that follows phases of so many rows, and where all sources stand at its start."""
        phase, cursors = self._phases[len(counts)], {}
        if counts:
            stream, before = self._streams(counts[:-1])
            if _mix_of(phase) == _mix_of(self._phases[len(counts) - 1]):
                return replace(stream, offset=stream.offset + counts[-1]), before
            moved = {key: cursor for cursor in stream.after(counts[-1]) for key in cursor.rows.names}
            cursors = {**before, **moved}

        data, seed = phase.recipe.data, phase.recipe.seed
        prefix = f"{seed}/from {phase.start}" if counts else seed
        mine = [
            resumed(rows, cursors, f"{prefix}/{owner}" if data.shuffle else None)
            for owner, rows in enumerate(phase.sources)
        ]
        sizes, left = [len(rows) for rows in phase.sources], [cursor.left for cursor in mine]
        mix = Mix(sizes, source_weights(data.train), shuffle=data.shuffle, left=left)
        return CursorStream(mine, mix), cursors


def open_phases(recipe: Recipe) -> Phases:
    """Fetch, prepare and check the data of every phase. As `open_corpus`, before a process group exists."""
    corpus = open_corpus(recipe)
    (_, first), *later = recipe.by_phase().items()
    opener = _opener(first, corpus)

    phases = [Phase(0, 0, first, corpus.fingerprint, corpus.notes, opener.first)]
    for start, changed in later:
        sources, notes = phases[-1].sources, list[str]()
        if changed.data != phases[-1].recipe.data:
            with prefixed(f"phases, from step {start} on"):
                for source in changed.data.train:
                    fetch_missing(source)
                sources, notes = opener.later(changed)
                notes += _whole_epochs(changed, sources).notes

        rows = _whole_epochs(changed, sources).fingerprint
        fingerprint = fingerprint_of(corpus.fingerprint, rows, start, changed.rows_per_step)
        phases[-1] = replace(phases[-1], end=start)
        phases.append(Phase(start, start, changed, fingerprint, notes, sources))

    phases[-1] = replace(phases[-1], end=_length(phases))
    return Phases(corpus, phases)


def _opener(recipe: Recipe, corpus: Corpus) -> _Opener:
    if recipe.data.kind == "text":
        return TextPhases(corpus.tokenizer, corpus.train.sources, corpus.val)
    return _MixedPhases(recipe, corpus)


class _MixedPhases:
    """Conversations, and any plain text among them."""

    def __init__(self, recipe: Recipe, corpus: Corpus) -> None:
        from samestep.data.chat.phases import ChatPhases

        def texts(sources: Sequence[RowSource]) -> list[RowSource]:
            return [rows for rows in sources if isinstance(rows, TextRows)]

        chats = [rows for rows in corpus.train.sources if not isinstance(rows, TextRows)]
        self._chat = ChatPhases(apart(recipe)[0], corpus.tokenizer, chats)
        self._text = TextPhases(corpus.tokenizer, texts(corpus.train.sources), texts(corpus.val))
        self.first: Sequence[ResumableRows] = together(recipe.data, self._chat.first, self._text.first)

    def later(self, recipe: Recipe) -> tuple[Sequence[ResumableRows], list[str]]:
        chat, text = apart(recipe)
        (chats, notes), (texts, more) = self._chat.later(chat), self._text.later(text)
        return together(recipe.data, chats, texts), notes + more


def _whole_epochs(recipe: Recipe, sources: Sequence[ResumableRows]) -> RowStream:
    return RowStream(sources, source_weights(recipe.data.train), shuffle=recipe.data.shuffle)


def _mix_of(phase: Phase) -> object:
    stream = _whole_epochs(phase.recipe, phase.sources)
    return stream.fingerprint, [dict(rows.names) for rows in phase.sources]


def _length(phases: Sequence[Phase]) -> int:
    """The run's steps. Tokens and epochs add up over the phases."""
    length = phases[0].recipe.train
    steps, tokens, epochs = length.steps or DEFAULT_STEPS, length.tokens or 0, length.epochs or 0
    for phase in phases:
        recipe = phase.recipe
        if length.tokens:
            steps = phase.start - (-tokens // recipe.train.batch_tokens)
        if length.epochs:
            needed = round(epochs * phase.rows_per_epoch / recipe.rows_per_step, 9)
            steps = phase.start + max(math.ceil(needed), 1)
        if phase is not phases[-1] and steps <= phase.end:
            raise InputError(
                f"phases: one starts after step {phase.end}, but the run has only {steps}, so it would never "
                "begin. Lengthen the run, or move or remove that phase. train.stop_at_step stops a run early."
            )
        tokens -= phase.tokens
        epochs -= phase.steps * recipe.rows_per_step / phase.rows_per_epoch
    return steps
