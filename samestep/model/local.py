"""Scoring with a model that is whole, in one process."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from samestep.model.anatomy import context_of
from samestep.model.attention import attention_for_any_length
from samestep.model.inputs import Inputs
from samestep.model.language_model import LanguageModel, Want
from samestep.model.scorer import BatchScorer, Value


class LocalScorer(BatchScorer):
    """A `Scorer` for a model in evaluation mode. The model is left as it is."""

    data_rank = 0
    data_size = 1

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> None:
        self._language_model = LanguageModel(model, dtype)
        self.context = context_of(model.config)
        self.next_logits(torch.zeros(1, 2, dtype=torch.int64))  # the first call holds full logits

    def gather(self, value: Value) -> Sequence[Value]:
        return [value]

    def check_stop(self) -> None:
        """Nothing asks a lone model to stop."""

    @torch.no_grad()
    @attention_for_any_length()
    def _ask(self, batch: Inputs, want: Want) -> Tensor:
        return self._language_model(batch.to(self._language_model.model.device), want).cpu()
