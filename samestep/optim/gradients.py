"""The norm, the clip and fp16's loss scale, for every layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from samestep.model.torch_internals import foreach_mul_, foreach_norm
from samestep.optim.optimizer import Piece

GROWTH_INTERVAL = 1000


def squared_norm(pieces: Sequence[Piece], unit: float) -> Tensor:
    """This process's part of it. The gradients are `unit` times too large."""
    # The order of the sum decides its last bit, and so every later number of a released recipe.
    gradients = sorted(_gradients([piece for piece in pieces if piece.owned]), key=Tensor.numel, reverse=True)
    return (torch.stack(foreach_norm(gradients)) / unit).square().sum() if gradients else torch.zeros(())


def clip_gradients(pieces: Sequence[Piece], norm: float, limit: float | None, unit: float) -> None:
    """`unit` is divided out only here, in fp32, so that fp16 overflows where it does on one process."""
    factor = (min(limit / (norm + 1e-6), 1.0) if limit else 1.0) / unit
    if factor != 1 and (gradients := _gradients(pieces)):
        foreach_mul_(gradients, factor)


def gradient_of(tensor: Tensor) -> Tensor:
    """Zeros for a parameter that the step did not use, as ZeRO's flat buffers would hold."""
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor.grad


def _gradients(pieces: Sequence[Piece]) -> list[Tensor]:
    return [gradient_of(piece.weight) for piece in pieces if piece.weight.numel()]


@dataclass(frozen=True)
class LossScale:
    """Keeps small gradients from vanishing in fp16."""

    value: float = 65536.0
    good_steps: int = 0

    @property
    def at_floor(self) -> bool:
        """An overflow now is no longer the scale's fault."""
        return self.value <= 1

    def after(self, *, overflow: bool) -> Self:
        if overflow:
            return replace(self, value=max(self.value / 2, 1.0), good_steps=0)
        if self.good_steps + 1 == GROWTH_INTERVAL:
            return replace(self, value=self.value * 2, good_steps=0)
        return replace(self, good_steps=self.good_steps + 1)
