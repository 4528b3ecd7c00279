"""What evaluation needs of a model, however it is laid out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from samestep.model.inputs import Inputs
from samestep.model.language_model import Want

Value = TypeVar("Value")


class Scorer(Protocol):
    """A model that can be asked questions, without gradients or dropout. Tensors come and go on the CPU.

    Processes may hold pieces of one model, so every process makes the same calls, equally often. Those with
    the same `data_rank` pass the same tensors and get the same answers.
    """

    @property
    def data_rank(self) -> int:
        """Which of the `data_size` shares of the work is this process's."""

    @property
    def data_size(self) -> int: ...

    @property
    def context(self) -> int | None:
        """The most positions the model accepts, if it has a limit."""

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

    def next_logits(self, input_ids: Tensor) -> Tensor:
        """The fp32 logits that follow each row, [rows, vocabulary]."""

    def gather(self, value: Value) -> Sequence[Value]:
        """Every share's `value`, in order of `data_rank`."""

    def check_stop(self) -> None:
        """Call between batches. Raises, on all processes together, when the run has been asked to stop."""


class BatchScorer(ABC):
    """A `Scorer`'s two questions, put as batches."""

    def token_losses(
        self,
        input_ids: Tensor,
        targets: Tensor,
        position_ids: Tensor | None = None,
        visible: Tensor | None = None,
    ) -> Tensor:
        return self._ask(Inputs.of(input_ids, targets, position_ids, visible), "token_losses")

    def next_logits(self, input_ids: Tensor) -> Tensor:
        return self._ask(Inputs.of(input_ids, input_ids), "next_logits")

    @abstractmethod
    def _ask(self, batch: Inputs, want: Want) -> Tensor:
        """The answer of an `LanguageModel`, on the CPU."""
