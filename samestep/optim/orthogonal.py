"""Orthogonalising the update of a stored weight, which may hold several matrices, with matmuls alone."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from samestep.model.anatomy import owner_of

Quintic = tuple[float, float, float]  # of s, s ** 3 and s ** 5

_LEAST_VALUE = 1e-3  # as a share of the largest; smaller ones are mostly bf16's rounding
_MARGIN = 1.02  # rounding may push a value this far above its bound, where a quintic is steep
_LEAST_FITTED = 0.02  # a quintic fitted to a wider range dips so near 0 that rounding could cross it
_LEAST_RMS = 1e-6  # of a neuron's update; one below this is rounding, and is not scaled up in full


@dataclass(frozen=True)
class Form:
    """How a weight's numbers make up the matrices [outputs, inputs] that are orthogonalised."""

    shape: tuple[int, int]
    transposed: bool = False  # stored as [inputs, outputs], like GPT-2's
    parts: int = 1  # 3 for fused queries, keys and values
    heads: int = 1  # above 1 where the parts alternate head by head, like GPT-NeoX's

    @classmethod
    def of(cls, meta_model: PreTrainedModel, name: str) -> Self:
        """For fused experts, that of one expert."""
        layer = owner_of(meta_model, name)
        *experts, rows, columns = meta_model.get_parameter(name).shape
        if experts:  # Llama 4's are transposed without saying so
            unsaid = type(layer).__name__ == "Llama4TextExperts"
            return cls((rows, columns), getattr(layer, "is_transposed", unsaid))

        transposed = isinstance(layer, Conv1D)
        outputs, inputs = (columns, rows) if transposed else (rows, columns)

        kind = name.split(".")[-2]
        if outputs == 3 * inputs and kind in ("c_attn", "qkv_proj", "Wqkv"):
            return cls((rows, columns), transposed, 3)
        if outputs == 3 * inputs and kind == "query_key_value":
            return cls((rows, columns), transposed, 3, meta_model.config.num_attention_heads)
        return cls((rows, columns), transposed)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def outputs(self) -> int:
        return self.shape[self.transposed]

    def even_out(self, update: Tensor, squares: Tensor, beta: float) -> None:
        """NorMuon, in place, on a flat update and its neurons' mean squares [outputs, 1]."""
        stored, norm = update.view(self.shape), update.norm()
        whole = stored.T if self.transposed else stored
        squares.lerp_(whole.square().mean(1, keepdim=True), 1 - beta)
        whole.div_(squares.sqrt() + _LEAST_RMS)
        update.mul_(norm / update.norm().clamp(min=1e-15))

    def orthogonalised(self, updates: Tensor, iterations: int, dtype: torch.dtype) -> Tensor:
        """From [weights, numel] to the same, scaled so that one rate suits every shape."""
        count = len(updates)
        stored = updates.view(count, *self.shape)
        whole = stored.mT if self.transposed else stored
        inputs = whole.shape[2]

        by_part = whole.reshape(count, self.heads, self.parts, -1, inputs).transpose(1, 2)
        matrices = by_part.reshape(count * self.parts, -1, inputs)
        result = newton_schulz(matrices, iterations, dtype) * max(1.0, matrices.shape[1] / inputs) ** 0.5

        whole = result.reshape(by_part.shape).transpose(1, 2).reshape(whole.shape)
        return (whole.mT if self.transposed else whole).reshape(count, -1)


def newton_schulz(matrices: Tensor, iterations: int, dtype: torch.dtype) -> Tensor:
    """Each of [count, rows, columns] with its singular vectors kept and its singular values near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / _norms(x)).to(dtype)

    for number, (a, b, c) in enumerate(quintics(iterations)):
        gram = x @ x.mT
        if number == 0:  # its norm bounds the largest singular value more tightly than x's own
            bound = _norms(gram)
            gram, x = gram.div_(bound), x.div_(bound.sqrt())
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float()


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(matrices, keepdim=True, dtype=torch.float32).clamp(min=1e-15)


@cache
def quintics(iterations: int) -> tuple[Quintic, ...]:
    """Each brings what the last one left as near to 1 as a quintic can, as in the Polar Express method.

    Three take the values from 0.01 to 1 to within about 0.3 of 1. Each further one reaches 4 times lower.
    """
    low, high, found = max(0.01 * 4.0 ** (3 - iterations), _LEAST_VALUE), 1.0, []
    for _ in range(iterations):
        high *= _MARGIN
        quintic = _nearest_to_one(max(low, _LEAST_FITTED * high), high)
        low, high = (float(quintic @ [s, s**3, s**5]) for s in (low, high))

        a, b, c = (quintic * 2 / (low + high)).tolist()  # centres the new range on 1
        low, high = 2 * low / (low + high), 2 * high / (low + high)
        found.append((a, b, c))
    return tuple(found)


def _nearest_to_one(low: float, high: float) -> np.ndarray:
    """Remez's exchange: the best quintic's error alternates in sign at both ends and its two turns."""
    points = np.linspace(low, high, 4)
    for _ in range(20):
        terms = np.stack([points, points**3, points**5, [1, -1, 1, -1]], axis=1)
        quintic = np.linalg.solve(terms, np.ones(4))[:3]
        points[1:3] = np.sqrt(np.sort(np.roots(quintic[::-1] * [5, 3, 1])))
    return quintic
