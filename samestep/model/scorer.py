"""What evaluation needs of a model, however it is laid out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from samestep.console import is_main_process
from samestep.model.anatomy import context_of
from samestep.model.attention import attention_for_any_length
from samestep.model.inputs import Inputs
from samestep.model.language_model import LanguageModel, Want

Work = TypeVar("Work")
Value = TypeVar("Value")


class Scorer(ABC):
    """A model that can be asked questions, without gradients or dropout. Tensors come and go on the CPU.

    Processes may hold pieces of one model, so every process makes the same calls, equally often. Those with
    the same `data_rank` pass the same tensors and get the same answers. The defaults are a lone process's.
    """

    context: int | None  # the most positions the model accepts, if it has a limit

    @property
    def data_rank(self) -> int:
        """Which of the `data_size` shares of the work is this process's."""
        return 0

    @property
    def data_size(self) -> int:
        return 1

    def token_losses(
        self,
        input_ids: Tensor,
        targets: Tensor,
        position_ids: Tensor | None = None,
        visible: Tensor | None = None,
    ) -> Tensor:
        """The fp32 loss of each target, [rows, length]; 0 where the target is IGNORE.

        The head is computed only where there is a target. `position_ids` that restart at 0 isolate examples.
        `visible`, a boolean [rows, length, length], says instead which keys each query may attend to.
        """
        return self._ask(Inputs.of(input_ids, targets, position_ids, visible), "token_losses")

    def next_logits(self, input_ids: Tensor) -> Tensor:
        """The fp32 logits that follow each row, [rows, vocabulary]."""
        return self._ask(Inputs.of(input_ids, input_ids), "next_logits")

    def gather(self, value: Value) -> Sequence[Value]:
        """Every share's `value`, in order of `data_rank`."""
        return [value]

    def check_stop(self) -> None:  # noqa: B027
        """Call between batches. Raises, on all processes together, when the run has been asked to stop."""

    @abstractmethod
    def _ask(self, batch: Inputs, want: Want) -> Tensor:
        """The answer of a `LanguageModel`, on the CPU."""


class LocalScorer(Scorer):
    """For a model that is whole, in one process, and in evaluation mode. The model is left as it is."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> None:
        self._language_model = LanguageModel(model, dtype)
        self.context = context_of(model.config)
        few = torch.tensor([[0, 1]])  # the first call holds full logits
        with torch.no_grad(), attention_for_any_length():
            self._language_model.check_chunks(Inputs.of(few, few).to(model.device))

    @torch.no_grad()
    @attention_for_any_length()
    def _ask(self, batch: Inputs, want: Want) -> Tensor:
        return self._language_model(batch.to(self._language_model.model.device), want).cpu()


def share_out(
    scorer: Scorer, batches: Sequence[Work], score: Callable[[Work], Value], label: str
) -> list[Value]:
    """`score` of every batch, in order and on every process, each of which works on its own share."""
    rank, size = scorer.data_rank, scorer.data_size
    firsts = range(0, len(batches), size)

    mine = []
    for first in tqdm(firsts, label, leave=False, delay=2, disable=None if is_main_process() else True):
        scorer.check_stop()
        # Sharded weights are gathered in every call, so a process with no batch left repeats the last one.
        mine.append(score(batches[min(first + rank, len(batches) - 1)]))

    shares = scorer.gather(mine)
    return [shares[index % size][index // size] for index in range(len(batches))]
