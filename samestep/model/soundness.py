"""A check, before training, that no token sees what it must not."""

import torch

from samestep.errors import InputError
from samestep.model.scorer import Scorer

_LENGTH = 8


def require_sound_attention(scorer: Scorer, kind: str, *, packed: bool, exact: bool) -> None:
    """Change some tokens, and refuse the model if losses move that cannot depend on them."""
    length = min(_LENGTH, scorer.context or _LENGTH)
    half = length // 2
    tolerance = 1e-4 if exact else 5e-2
    row = torch.arange(length)[None] % 2

    def moved(changed: slice, watched: slice, positions: torch.Tensor | None) -> bool:
        other = row.clone()
        other[:, changed] = 1 - other[:, changed]
        before, after = (scorer.token_losses(ids, row, positions)[:, watched] for ids in (row, other))
        return not torch.allclose(before, after, rtol=tolerance, atol=tolerance, equal_nan=True)

    first, second = slice(0, half), slice(half, length)
    if moved(second, first, None):
        raise InputError(
            f"model: this {kind} lets tokens see later ones, so it would learn to copy them. If it is an "
            "encoder, set model.config.is_decoder=true."
        )
    if packed and moved(first, second, torch.cat([torch.arange(half), torch.arange(length - half)])[None]):
        raise InputError(
            f"data.kind: {kind} cannot keep packed examples apart, so it cannot be trained on chat data."
        )
