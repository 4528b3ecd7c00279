"""Whether a model whose head is frozen can learn to end its replies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samestep.console import is_main_process, warn
from samestep.data.tokenizers import Tokenizer
from samestep.model.spec import ModelSpec
from samestep.model.token_rows import ROWS

# Rows that never trained lie closer together than this share of a usual row's distance from the mean.
_ALIKE = 0.1


def warn_if_cannot_stop(spec: ModelSpec, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
    """A base model never met a chat template's tokens, so its head gives them all much the same logit."""
    head = spec.meta_model.get_output_embeddings()
    if not (is_main_process() and spec.pretrained) or head is None:
        return
    stop_ids = [token for token in stop_ids if token not in spec.additions.trained_tokens]
    if not stop_ids or any(p.requires_grad for name, p in head.named_parameters() if name != ROWS):
        return

    name = next(name for name, found in spec.meta_model.named_parameters() if found is head.weight)
    rows = spec.initial(name)[: tokenizer.vocab_size]
    usual = _distances(rows, rows.mean(0)).median()
    for token in stop_ids:
        if twins := int((_distances(rows, rows[token]) <= _ALIKE * usual).sum()) - 1:
            warn(
                f"tuning.method: {spec.recipe.tuning.method} freezes the head, which cannot "
                f"tell the stop token {tokenizer.decode([token])} from {twins:,} more that this model never "
                "learnt, so its replies may never stop. In a new run, use lora with that token in "
                "tuning.train_tokens; or set tuning.method=full; or start from an instruction-tuned model."
            )


def _distances(rows: Tensor, row: Tensor) -> Tensor:
    # Through a matmul, small distances would be lost to rounding.
    return torch.cdist(rows, row[None], compute_mode="donot_use_mm_for_euclid_dist")[:, 0]
