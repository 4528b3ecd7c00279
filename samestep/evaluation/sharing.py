"""Dividing an evaluation's batches between processes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tqdm import tqdm

from samestep.console import is_main_process
from samestep.model.scorer import Scorer

Work = TypeVar("Work")
Result = TypeVar("Result")


def share_out(
    scorer: Scorer, batches: Sequence[Work], score: Callable[[Work], Result], label: str
) -> list[Result]:
    """`score` of every batch, in order and on every process, each of which works on its own share."""
    rank, size = scorer.data_rank, scorer.data_size
    firsts = range(0, len(batches), size)

    mine = []
    for first in tqdm(firsts, label, leave=False, delay=2, disable=None if is_main_process() else True):
        scorer.check_stop()
        # Sharded weights are gathered in every call, so a process with no batch left repeats the last one.
        mine.append(score(batches[min(first + rank, len(batches) - 1)]))

    shares = scorer.gather(mine)
    return [shares[index % size][index // size] for index in range(len(batches))]
