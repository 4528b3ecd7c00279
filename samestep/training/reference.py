"""The starting model's log-probabilities of preference pairs: computed once, cached, and found by content.

The run's own model gives them, before it trains or takes up a checkpoint, so no second one is ever held.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from samestep.console import counted, say
from samestep.data.chat.cache import CacheEntry, cached, found_in_cache
from samestep.data.fingerprints import fingerprint_of
from samestep.data.phases import Skips
from samestep.data.rows import IGNORE, Ids, Rows
from samestep.model.custom import is_custom
from samestep.model.scorer import Scorer, share_out
from samestep.model.scores import Batch
from samestep.objectives.dpo import Dpo
from samestep.parallel.world import World
from samestep.training.job import Job

# Each window is an entry of the cache, so a pass that is stopped loses at most one.
WINDOW_ROWS = 256


@dataclass(frozen=True)
class _Window:
    key: str
    read: Callable[[Ids], Rows]
    rows: range


class Reference:
    """For the rows that a run of `steps` may read. All processes make the same calls."""

    def __init__(self, job: Job, world: World, steps: int, skips: Skips = ()) -> None:
        model, self._objective = _model_key(job), job.objective
        windows = {}
        for name, read, count in _sources(job, steps, skips):
            for first in range(0, count, WINDOW_ROWS):
                rows = range(first, min(first + WINDOW_ROWS, count))
                key = fingerprint_of("reference", model, name, rows.start, rows.stop)
                windows[key] = _Window(key, read, rows)

        self._entries = {key: found_in_cache(key) for key in windows}
        absent = set().union(*world.gather({key for key, entry in self._entries.items() if not entry}))
        self.missing = [window for key, window in windows.items() if key in absent]

    def compute(self, scorer: Scorer, tokens_at_once: int) -> None:
        """What is `missing`. The scorer's model must be as the run started, and past its first call."""
        if not self.missing:
            return
        count = sum(len(window.rows) for window in self.missing)
        say(f"Scoring {counted(count, 'row')} of pairs with the starting model, once.")

        while self.missing:
            window = self.missing[0]
            rows = window.read(np.array(window.rows))
            size = max(tokens_at_once // rows.input_ids.shape[1], 1)
            batches = [rows[first : first + size] for first in range(0, len(rows), size)]
            logprobs = np.concatenate(share_out(scorer, batches, partial(_logprobs, scorer), "reference"))
            self._entries[window.key] = cached(window.key, partial(_write, rows, logprobs))
            del self.missing[0]

    def of(self, rows: Rows, size: int) -> Tensor:
        """For each target, or 0: [size, seq_len], since a micro-batch may be filled up beyond its rows."""
        hashes, owners, starts, values = self._index
        found = np.zeros((size, rows.targets.shape[1]), np.float32)
        for digest, row, places in _sides(rows):
            at = min(int(np.searchsorted(hashes, np.uint64(digest))), len(hashes) - 1)
            if hashes[at] != digest:
                raise RuntimeError("a pair has no reference, so the run reads other rows than it planned to")
            found[row, places] = values[owners[at]][starts[at] : starts[at] + len(places)]
        return torch.from_numpy(found)

    def judge(self, rows: Rows, logprobs: Tensor) -> dict[str, float]:
        """DPO's sums for some validation rows."""
        if not isinstance(objective := self._objective, Dpo):
            return {}
        batch = Batch(*map(torch.from_numpy, (rows.input_ids, rows.position_ids, rows.targets)))
        sums = objective.sums(logprobs, self.of(rows, len(rows)), batch)
        named = {"val_dpo_loss" if name == "loss" else f"val_{name}": total for name, total in sums.items()}
        return {name: float(total) for name, total in (named | {"count": objective.count(batch)}).items()}

    @cached_property
    def _index(self) -> tuple[NDArray[np.uint64], Ids, Ids, list[NDArray[np.float32]]]:
        """The sides' hashes in order; for each, its entry and where it starts there; each entry's values."""
        entries: list[CacheEntry] = [entry for entry in self._entries.values() if entry]
        hashes = [entry.array("hashes.bin", "<u8") for entry in entries]
        owners = np.repeat(np.arange(len(entries)), list(map(len, hashes)))
        starts = np.concatenate([entry.array("starts.bin", "<i8") for entry in entries])
        order = np.argsort(joined := np.concatenate(hashes), kind="stable")
        return joined[order], owners[order], starts[order], [e.array("logprobs.bin", "<f4") for e in entries]


def _model_key(job: Job) -> str:
    """All that decides the starting model's numbers. New adapters change none, so their size is no part."""
    recipe, identity, meta_model = job.recipe, job.identity, job.spec.meta_model
    weights: Any = (identity["base_model"] or {}).get("fingerprint")
    weights = weights or [recipe.seed, recipe.model.init.model_dump()]

    code = job.spec.code_fingerprint
    if is_custom(meta_model) and not code:
        code = job.recipe.run_dir  # a class with no file cannot be told from its next version
        with suppress(OSError, TypeError):
            code = Path(inspect.getfile(type(meta_model))).read_text(errors="replace")
    changes = identity.get("adapter"), job.spec.additions.added_tokens
    rounding: list[Any] = [job.launch.precision, recipe.tuning.quantize]
    if job.launch.precision != "fp32":  # these decide which weights and sums stay in fp32
        rounding += [job.launch.name, recipe.tuning.method, recipe.tuning.frozen_precision]
    return fingerprint_of(
        weights, changes, identity["model_config"], code, transformers.__version__, rounding
    )


def _sources(job: Job, steps: int, skips: Skips) -> Iterator[tuple[Any, Callable[[Ids], Rows], int]]:
    """What identifies some rows, what reads them, and how many there are."""
    phases = job.phases
    needed = phases.rows_before(steps, skips)
    if len(phases) == 1 and needed < phases.at(0).rows_per_epoch and job.recipe.guard.spikes != "rollback":
        stream = job.corpus.fingerprint, job.recipe.seed
        yield stream, lambda rows: phases.read(0, int(rows[0]), int(rows[-1]) + 1), needed
    else:
        yield from ((rows.fingerprint, rows.read, len(rows)) for phase in phases for rows in phase.sources)
    yield from ((rows.fingerprint, rows.read, count) for rows, count in job.evaluator.validation.rows)


def _logprobs(scorer: Scorer, rows: Rows) -> NDArray[np.float32]:
    return -scorer.token_losses(
        *map(torch.from_numpy, (rows.input_ids, rows.targets, rows.position_ids))
    ).numpy()


def _sides(rows: Rows) -> Iterator[tuple[int, int, Ids]]:
    """The hash of each, its row, and where in that its targets are."""
    for row, length in enumerate(rows.lengths):
        for start, end in pairwise([*np.flatnonzero(rows.position_ids[row, :length] == 0), length]):
            targets = rows.targets[row, start:end]
            content = rows.input_ids[row, start:end].tobytes() + targets.tobytes()
            yield xxhash.xxh3_64_intdigest(content), row, start + np.flatnonzero(targets != IGNORE)


def _write(rows: Rows, logprobs: NDArray[np.float32], folder: Path) -> dict[str, Any]:
    sides = list(_sides(rows))
    values = [logprobs[row, places] for _, row, places in sides]
    np.array([digest for digest, *_ in sides], "<u8").tofile(folder / "hashes.bin")
    np.cumsum([0, *map(len, values[:-1])]).astype("<i8").tofile(folder / "starts.bin")
    np.concatenate(values).astype("<f4").tofile(folder / "logprobs.bin")
    return {}
