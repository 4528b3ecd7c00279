"""A check, before training, that no token sees what it must not."""

import torch
from transformers import PreTrainedModel

from samestep.errors import InputError
from samestep.model.scorer import Scorer

_LENGTH = 16
# A sound model's losses do not move at all. An untrained one that leaks moves them by only 1e-4 or so.
_TOLERANCE = 1e-5
# Experts are the exception: their products change shape with the other tokens, and so round differently.
_TOLERANCE_OF_EXPERTS = {True: 1e-4, False: 0.25}


def require_sound_attention(scorer: Scorer, outline: PreTrainedModel, *, packed: bool, fp32: bool) -> None:
    """Change some tokens, and refuse the model if losses move that cannot depend on them."""
    has_experts = any("expert" in name for name, _ in outline.named_parameters())
    tolerance = _TOLERANCE_OF_EXPERTS[fp32] if has_experts else _TOLERANCE
    kind, length = outline.config.model_type, min(_LENGTH, scorer.context or _LENGTH)
    half, row = length // 2, torch.arange(length)[None] % 2

    def moved(changed: slice, watched: slice, positions: torch.Tensor | None) -> bool:
        rows = [row.clone(), row.clone()]
        rows[0][:, changed], rows[1][:, changed] = 0, 1
        before, after = (scorer.token_losses(ids, row, positions)[:, watched] for ids in rows)
        return not torch.allclose(before, after, rtol=0, atol=tolerance, equal_nan=True)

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
