"""A few rows of a frozen embedding and head that train, and the rows of new tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from samestep.model.anatomy import mix_in
from samestep.model.torch_internals import shadowing

ROWS = "token_rows"  # the parameter, beside the layer's `weight`: [tokens, width]


class TokenHead(nn.Linear):
    token_rows: nn.Parameter
    token_ids: Tensor

    def forward(self, states: Tensor) -> Tensor:
        # From one matmul, the logits round as the chunked head's do. `own` adds only a gradient.
        logits = functional.linear(states, with_rows(self.weight, self.token_ids, self.token_rows), self.bias)
        own = functional.linear(states.detach(), self.token_rows)
        return logits.index_add(-1, self.token_ids, own - own.detach())


class _TokenEmbedding(nn.Module):
    """Both lookups are the layer's own, since it may scale what it finds."""

    token_rows: nn.Parameter
    token_ids: Tensor

    def forward(self, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_trained, numbers = (ids[..., None] == self.token_ids).max(-1)
        with shadowing(self, weight=self.token_rows, padding_idx=None):
            own = super().forward(numbers, *args, **kwargs)
        return own.where(is_trained[..., None], super().forward(ids, *args, **kwargs))


def with_rows(frozen: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """They are written into the frozen weight, since a copy would be as large."""
    frozen.data[ids] = rows.detach().to(frozen.dtype)
    return frozen


def can_train_rows(model: PreTrainedModel) -> bool:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return isinstance(embedding, nn.Embedding) and type(head) is nn.Linear


def train_rows(meta_model: PreTrainedModel, ids: Sequence[int]) -> None:
    """Layers that share their weight share these too."""
    embedding, head = meta_model.get_input_embeddings(), meta_model.get_output_embeddings()
    mix_in(embedding, _TokenEmbedding)
    head.__class__ = TokenHead

    made: dict[int, nn.Parameter] = {}
    for layer in (embedding, head):
        rows = nn.Parameter(layer.weight.new_empty(len(ids), layer.weight.shape[1]))
        layer.register_parameter(ROWS, made.setdefault(id(layer.weight), rows))
        layer.register_buffer("token_ids", torch.tensor(ids), persistent=False)


def trained_table(layer: Any) -> Tensor:
    """What may train of an embedding or a head."""
    return getattr(layer, ROWS, layer.weight)


def vocabulary_tensors(model: PreTrainedModel) -> list[str]:
    """The parameters that have a row, or a number, for each token."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    tables = {id(getattr(layer, key, None)) for layer in layers for key in ("weight", "bias")}
    return [name for name, parameter in model.named_parameters() if id(parameter) in tables]


def with_added_rows(table: Tensor, size: int, added: Sequence[int]) -> Tensor:
    """`added` may lie among rows that the model has to spare, or beyond them."""
    mean = table[: min(added)].mean(0)
    table = torch.cat([table, mean.expand(size - len(table), *mean.shape)])
    if table.ndim > 1:  # a spare row's bias stays, since an adapter could not hold another
        table[list(added)] = mean
    return table
