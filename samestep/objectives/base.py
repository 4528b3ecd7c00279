"""The interface of every loss, and the check that a user's gives the same step on every layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.data.rows import IGNORE, Rows
from samestep.errors import InputError
from samestep.model.head import FullLogits
from samestep.model.inputs import Inputs
from samestep.model.scores import Batch, Scores

Sums = Mapping[str, Tensor | float]


class Objective(ABC):
    """A loss. It must be a sum over rows, and keep no state from one call to the next."""

    @abstractmethod
    def loss(self, scores: Scores, batch: Batch) -> tuple[Tensor, Sums]:
        """The micro-batch's summed loss, and other sums to log, by name.

        Each is divided by the `count` of the whole step, over all processes.
        """

    def count(self, batch: Batch) -> Tensor | float:
        """What this micro-batch adds to the step's divisor. This `batch` is on the CPU."""
        return (batch.targets != IGNORE).sum()


def checked_sums(objective: Objective, result: Any) -> tuple[Tensor, Sums]:
    """What `objective.loss` returned, if it has the right form."""
    name = type(objective).__name__
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise InputError(
            f"objective: {name}.loss should return the loss and a dict, as in `return loss, {{}}`."
        )
    for key, value in [("loss", result[0]), *result[1].items()]:
        if (shape := torch.as_tensor(value).shape).numel() != 1:
            raise InputError(f"objective: {name}'s {key} has the shape {list(shape)}. Return its sum.")
    return torch.as_tensor(result[0]).reshape(()), result[1]


def require_sum(objective: Objective, rows: Rows, device: torch.device, *, packed: bool) -> list[str]:
    """Try it on `rows` with random scores, together and apart. Returns the names of its other sums."""
    logits = torch.randn(*rows.targets.shape, 2, generator=torch.Generator().manual_seed(0))

    def sums_of(part: slice) -> dict[str, float]:
        inputs = Inputs.of_rows(rows[part], len(rows[part]), packed=packed)
        states, there = inputs.select(logits[part]).to(device).requires_grad_(), inputs.to(device)
        scores = Scores(_TwoLogits(), states, there, 1.0)

        loss, others = checked_sums(objective, objective.loss(scores, Batch.of(there)))
        if inputs.trained and not loss.requires_grad and part == slice(None):
            raise InputError(f"objective: {type(objective).__name__}'s loss has no gradient from `scores`.")
        found = {**others, "(loss)": loss, "(count)": objective.count(Batch.of(inputs))}
        return {key: torch.as_tensor(value).item() for key, value in found.items()}

    with torch.random.fork_rng(devices=[]):
        whole, again = sums_of(slice(None)), sums_of(slice(None))
        parts = [sums_of(slice(row, row + 1)) for row in range(len(rows))]

    for key, value in whole.items():
        apart = [part.get(key, 0.0) for part in parts]
        is_random = again.get(key) != value
        if not is_random and abs(sum(apart) - value) > 1e-3 * sum(map(abs, apart)):
            raise InputError(
                f"objective: {type(objective).__name__}'s {key.strip('()')} is {value:.4g} for "
                f"{len(rows)} rows together, and {sum(apart):.4g} for the same rows apart, so it would "
                "change with the micro-batch. Return a sum over the rows, not a mean: it is divided later."
            )
    return [key for key in whole if key not in ("(loss)", "(count)")]


class _TwoLogits(FullLogits):
    """Every target is the first of two tokens."""

    def scores(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return super().scores(logits, torch.zeros_like(targets))

    def loss(self, logits: Tensor, targets: Tensor, scale: float) -> Tensor:
        return super().loss(logits, torch.zeros_like(targets), scale)
