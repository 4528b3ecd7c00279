"""Orthogonalising the update of a stored weight, which may hold several matrices."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from samestep.model.anatomy import owner_of
from samestep.optim.newton_schulz import newton_schulz


@dataclass(frozen=True)
class Form:
    """How a weight's numbers make up the matrices [outputs, inputs] that are orthogonalised."""

    shape: tuple[int, int]
    transposed: bool = False  # stored as [inputs, outputs], like GPT-2's
    parts: int = 1  # 3 for fused queries, keys and values
    heads: int = 1  # above 1 where the parts alternate head by head, like GPT-NeoX's

    @classmethod
    def of(cls, meta_model: PreTrainedModel, name: str) -> Self:
        layer = owner_of(meta_model, name)
        rows, columns = meta_model.get_parameter(name).shape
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
