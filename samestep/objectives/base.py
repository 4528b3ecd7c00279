"""The interface of every loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.data.rows import IGNORE
from samestep.errors import InputError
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
    return torch.as_tensor(result[0]).reshape(()).float(), result[1]
