"""Where a run stands, and the numbers of each step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from samestep.errors import InputError
from samestep.model.anatomy import aux_loss_weight
from samestep.model.flops import peak_tokens_per_s
from samestep.objectives.step import MeanLoss
from samestep.parallel.memory import GIB, peak_bytes
from samestep.parallel.world import World

if TYPE_CHECKING:
    from samestep.training.job import Job

_TIMES = ("train_time", "eval_time", "data_wait_time")
_OWN_NAMES = {
    *("step", "tokens", "loss", "grad_norm", "lr", "epoch", "aux_loss", "loss_scale", "skipped", "spike"),
    *("tokens_per_s", "tokens_per_s_per_device", "peak_memory_gib", "mfu", *_TIMES),
    *("val_loss", "val_perplexity", "val_bpb"),
}


@dataclass
class Progress:
    """All that a checkpoint holds besides tensors and the recipe."""

    step: int = 0  # also the position in the data, and in the schedule
    updates: int = 0  # the steps that were applied
    tokens: int = 0
    nonfinite_streak: int = 0

    # Seconds, over all starts.
    train_time: float = 0.0
    eval_time: float = 0.0
    data_wait_time: float = 0.0

    line: dict[str, Any] = field(default_factory=lambda: {"step": 0, "tokens": 0})  # this step's metrics
    reported: bool = False  # False until this step's evaluation and samples are done and written

    best_val_loss: float | None = None
    best_step: int | None = None

    def advance(self, updates: int, tokens: int, seconds: float, waited: float) -> None:
        self.step, self.updates, self.reported = self.step + 1, updates, False
        self.tokens += tokens
        self.train_time += seconds
        self.data_wait_time += waited

    def report(self, scores: dict[str, Any]) -> None:
        self.line, self.reported = self.line | scores | self.times(), True
        loss = scores.get("val_loss")
        if loss is not None and (self.best_val_loss is None or loss < self.best_val_loss):
            self.best_val_loss, self.best_step = loss, self.step

    def times(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in _TIMES}


@dataclass(frozen=True)
class Outcome:
    """What a step came to, over all processes. The sums have been divided."""

    loss: float
    aux_loss: float
    grad_norm: float  # before clipping
    others: dict[str, float]  # the objective's


def reduce_step(loss: MeanLoss, squared_norm: Tensor, world: World) -> Outcome:
    total, aux, squares, named = world.device_total(loss.loss, loss.aux_loss, squared_norm, len(loss.others))
    others: dict[str, float] = {}
    for theirs in world.gather({key: value.item() for key, value in loss.others.items()}) if named else []:
        others |= {key: others.get(key, 0.0) + value / loss.count for key, value in theirs.items()}
    return Outcome(total / loss.count, aux / loss.tokens, math.sqrt(squares), others)


class Meter:
    """Makes a step's line of metrics."""

    def __init__(self, job: "Job", device: torch.device) -> None:
        self._device, self._processes, self._epochs_after = device, job.launch.processes, job.epochs_after
        self._lr = job.rule.groups[0].lr if job.rule.own else job.recipe.optim.lr
        self._has_aux_loss = bool(aux_loss_weight(job.spec.config))
        self._peak_rate = peak_tokens_per_s(
            job.spec.meta_model, job.recipe.data.seq_len, device, job.launch.dtype
        )

    def line(self, progress: Progress, outcome: Outcome, rate_factor: float, speed: float) -> dict[str, Any]:
        line = {
            "step": progress.step,
            "tokens": progress.tokens,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": self._lr * rate_factor,
            "tokens_per_s": speed,
            "tokens_per_s_per_device": speed / self._processes,
            "epoch": self._epochs_after(progress.step),
            "peak_memory_gib": peak_bytes(self._device) / GIB,
            "aux_loss": outcome.aux_loss if self._has_aux_loss else None,
            "mfu": self._peak_rate and speed / self._processes / self._peak_rate,
        }
        require_free_names({"objective": list(outcome.others)})
        return finite({key: value for key, value in line.items() if value is not None} | outcome.others)


def finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity or NaN."""
    return {key: value if math.isfinite(value) else None for key, value in values.items()}


def require_free_names(named: Mapping[str, list[str]]) -> None:
    """`named` has the metrics that each part of the caller's code adds."""
    taken = set(_OWN_NAMES)
    for source, names in named.items():
        for name in names:
            if not isinstance(name, str) or name in taken or name.partition("/")[0] in _OWN_NAMES:
                raise InputError(
                    f"{source}: {name!r} is taken or is no text, so it cannot name a metric. Rename it."
                )
            taken.add(name)
