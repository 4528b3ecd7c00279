"""This process's micro-batches of each step, fetched ahead."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from samestep.data.rows import IGNORE
from samestep.model.inputs import Inputs
from samestep.parallel.layout import Layout
from samestep.training.job import Job
from samestep.training.stops import stopping_without_data

STEPS_AHEAD = 2


@dataclass(frozen=True)
class StepBatches:
    rounds: list[list[Inputs]]  # this process's, as `Layout.backward` takes them
    trained: int  # tokens that carry a loss, over all processes
    inputs: int  # tokens that are not padding, over all processes
    waited: float = 0.0  # seconds


class Batches:
    """Step k, from 0, takes rows k * n to (k + 1) * n of the stream, whatever the layout."""

    def __init__(self, job: Job, layout: Layout, first_step: int) -> None:
        self._job = job
        self._layout = layout
        self._reader = ThreadPoolExecutor(1, "samestep-rows")
        self._ahead: deque[Future[StepBatches]] = deque()
        self.seek(first_step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.shutdown(cancel_futures=True)

    def seek(self, step: int) -> None:
        """Go on from `step`, cut as the layout now wants it."""
        self._next = step
        self._ahead.clear()
        for _ in range(STEPS_AHEAD):
            self._request()

    def take(self) -> StepBatches:
        began = time.perf_counter()
        reading = self._ahead.popleft()
        mine = None if reading.exception() else reading.result()
        waited = time.perf_counter() - began
        self._request()

        world = self._layout.world
        trained, inputs, failures = world.total(*(mine.trained, mine.inputs, 0) if mine else (0, 0, 1))
        if failures:
            with stopping_without_data():
                world.each(lambda: reading.result().trained)  # raises the error on all processes

        readers = world.size // self._layout.data_size  # the stages of a pipeline all read the same rows
        return StepBatches(reading.result().rounds, trained // readers, inputs // readers, waited)

    def _request(self) -> None:
        self._ahead.append(self._reader.submit(self._read, self._next))
        self._next += 1

    def _read(self, step: int) -> StepBatches:
        recipe, corpus, layout = self._job.recipe, self._job.corpus, self._layout
        batching, count, seq_len = layout.batching, recipe.rows_per_step, recipe.data.seq_len
        first, end = (count * rank // layout.data_size for rank in (layout.data_rank, layout.data_rank + 1))
        rows = corpus.train.read(np.arange(first, end, dtype=np.int64) + step * count)

        # Rows that carry no loss fill the gap. Each is one long example of token 0.
        shape = batching.slots, seq_len
        input_ids, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
        position_ids = np.tile(np.arange(seq_len, dtype=np.int64), (batching.slots, 1))
        input_ids[: len(rows)], targets[: len(rows)] = rows.input_ids, rows.targets
        position_ids[: len(rows)] = rows.position_ids

        columns = [input_ids, targets, position_ids] if corpus.packed else [input_ids, targets]
        pieces = zip(*(torch.from_numpy(column).split(batching.rows) for column in columns), strict=True)
        batches = [Inputs.of(*piece) for piece in pieces]
        rounds = [
            batches[start : start + batching.chunks] for start in range(0, len(batches), batching.chunks)
        ]
        return StepBatches(rounds, sum(batch.trained for batch in batches), int(rows.lengths.sum()))
