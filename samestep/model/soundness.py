"""A check on a model's weights before training: no token sees what it must not."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from samestep.errors import InputError
from samestep.model.anatomy import has_experts
from samestep.model.scorer import Scorer

_LENGTH = 16
# A sound model's losses do not move at all. An untrained one that leaks moves them by only 1e-4 or so.
_TOLERANCE = 1e-5

# The token that each row's changed half is filled with, in the first call; the second has the other one.
# Both calls so hold the same rows, and each expert's matmul has one shape, and one way of rounding.
_FILLINGS = (0, 1, 1, 0, 1, 0)
# A token's place in that matmul does move. Equal rows show how much that rounds; this many times it passes.
_ROUNDING_MARGIN = 4


def require_sound_attention(scorer: Scorer, meta_model: PreTrainedModel, *, packed: bool) -> None:
    """Change some tokens, and refuse the model if losses move that cannot depend on them."""
    routed = has_experts(meta_model)
    kind, length = meta_model.config.model_type, min(_LENGTH, scorer.context or _LENGTH)
    half, rows = length // 2, (torch.arange(length) % 2).repeat(len(_FILLINGS), 1)
    fillings = torch.tensor(_FILLINGS)

    def moved(changed: slice, watched: slice, positions: Tensor | None) -> bool:
        calls = [rows.clone(), rows.clone()]
        calls[0][:, changed], calls[1][:, changed] = fillings[:, None], 1 - fillings[:, None]
        before, after = (scorer.token_losses(ids, rows, positions)[:, watched] for ids in calls)

        rounding = _spread(torch.cat([before, after]), torch.cat([fillings, 1 - fillings])) if routed else 0
        tolerance = _TOLERANCE + _ROUNDING_MARGIN * rounding
        return not torch.allclose(before, after, rtol=0, atol=tolerance, equal_nan=True)

    first, second = slice(0, half), slice(half, length)
    if moved(second, first, None):
        raise sees_later_tokens(kind)
    restarting = torch.cat([torch.arange(half), torch.arange(length - half)]).repeat(len(rows), 1)
    if packed and moved(first, second, restarting):
        raise InputError(
            f"data.kind: {kind} cannot keep packed examples apart, so it cannot be trained on chat data."
        )


def sees_later_tokens(kind: str) -> InputError:
    return InputError(
        f"model: this {kind} lets tokens see later ones, so it would learn to copy them. If it is an "
        "encoder, set model.config.is_decoder=true."
    )


def _spread(losses: Tensor, fillings: Tensor) -> float:
    """The most that a token's loss differs between rows with the same filling."""
    equal_rows = (losses[fillings == filling] for filling in (0, 1))
    ranges = torch.cat([found.amax(0) - found.amin(0) for found in equal_rows])
    return max(ranges[ranges.isfinite()].tolist(), default=0.0)
