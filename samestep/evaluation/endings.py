"""The loss of several endings of one context, with the context run once.

The endings follow their context in one row. A mask lets each see the context and itself only, and
their positions all go on from the context's. The context's last token predicts the first of every
ending, but a position has one target, so each ending opens with its own copy of that token:

    input      a   b   c   x1  x2  c   y1      context: a b c
    target     .   .   x1  x2  x3  y1  y2      endings: x1 x2 x3, and y1 y2
    position   0   1   2   3   4   2   3
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from samestep.data.rows import IGNORE
from samestep.model.scorer import Scorer, share_out

CONTEXT, PADDING = -1, -2  # the owners of the positions that belong to no ending


@dataclass(frozen=True)
class Question:
    context: list[int]  # at least one token
    endings: list[list[int]]


@dataclass(frozen=True)
class _Row:
    context: list[int]
    endings: dict[int, list[int]]  # by their number among all the questions' endings

    def __len__(self) -> int:
        return len(self.context) - 1 + sum(map(len, self.endings.values()))


def ending_losses(
    scorer: Scorer, questions: Sequence[Question], batch_tokens: int, label: str
) -> NDArray[np.float64]:
    """Each ending's summed loss, [questions, endings]; infinite for one with no tokens.

    A batch holds at most `batch_tokens`, unless one context and one ending alone are longer.
    """
    width = min(batch_tokens, scorer.context or batch_tokens) if _takes_masks(scorer) else 0
    count = len(questions[0].endings)
    rows = [
        row
        for number, question in enumerate(questions)
        for row in _rows(question, number * count, width, scorer.context)
    ]

    losses = np.array(
        [0 if ending else np.inf for question in questions for ending in question.endings], float
    )
    batches = list(_batches(rows, batch_tokens))
    for sums in share_out(scorer, batches, lambda batch: _sums(scorer, batch), label):
        for ending, loss in sums:
            losses[ending] += loss

    # Equal endings must tie. Scored apart they would differ by rounding, which would then pick the answer.
    firsts = np.array([list(map(question.endings.index, question.endings)) for question in questions])
    return np.take_along_axis(losses.reshape(len(questions), count), firsts, 1)


def _takes_masks(scorer: Scorer) -> bool:
    """Asked with the same row on every process, so that all of them lay out their rows alike."""
    try:
        _sums(scorer, [_Row([0], {0: [0], 1: [0]})])
    except NotImplementedError:
        return False
    return True


def _rows(question: Question, first: int, width: int, limit: int | None) -> Iterator[_Row]:
    """Endings share a row as far as `width` allows. No position is beyond the model's `limit`."""
    shared = _Row(question.context, {})
    for number, ending in enumerate(question.endings, start=first):
        if not ending:
            continue
        if limit and len(question.context) - 1 + len(ending) > limit:
            yield from _cut_rows(question.context, number, ending, limit)
            continue
        if shared.endings and len(shared) + len(ending) > width:
            yield shared
            shared = _Row(question.context, {})
        shared.endings[number] = ending

    if shared.endings:
        yield shared


def _cut_rows(context: list[int], number: int, ending: list[int], limit: int) -> Iterator[_Row]:
    """Cut the context from the left. An ending that is itself too long is scored half a window at a time."""
    stride = len(ending) if len(ending) <= limit else max(limit // 2, 1)
    for start in range(0, len(ending), stride):
        part = ending[start : start + stride]
        before = context + ending[:start]
        yield _Row(before[-(limit + 1 - len(part)) :], {number: part})


def _batches(rows: Sequence[_Row], batch_tokens: int) -> Iterator[list[_Row]]:
    """Rows of like length go together, so that little is padding."""
    rows = sorted(rows, key=len, reverse=True)
    start = 0
    while start < len(rows):
        size = max(batch_tokens // len(rows[start]), 1)
        yield rows[start : start + size]
        start += size


def _sums(scorer: Scorer, rows: Sequence[_Row]) -> list[tuple[int, float]]:
    """The number and the summed loss of each ending in these rows."""
    shape = len(rows), max(map(len, rows))
    input_ids, position_ids = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    targets, owners = np.full(shape, IGNORE, np.int64), np.full(shape, PADDING, np.int64)

    spans = []
    for index, row in enumerate(rows):
        end = fork = len(row.context) - 1
        input_ids[index, :fork] = row.context[:-1]
        position_ids[index, :fork] = range(fork)
        owners[index, :fork] = CONTEXT
        for number, ending in row.endings.items():
            span = index, slice(end, end + len(ending))
            input_ids[span] = [row.context[-1], *ending[:-1]]
            position_ids[span] = range(fork, fork + len(ending))
            targets[span], owners[span] = ending, number
            spans.append((number, span))
            end += len(ending)

    inputs = [input_ids, targets]
    if any(len(row.endings) > 1 for row in rows):  # otherwise the causal mask is the right one
        queries, keys = owners[:, :, None], owners[:, None, :]
        inputs += [position_ids, np.tril((keys == queries) | (keys == CONTEXT))]

    losses = scorer.token_losses(*map(torch.from_numpy, inputs)).double().numpy()
    return [(number, float(losses[span].sum())) for number, span in spans]
