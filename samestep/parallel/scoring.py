"""A layout, as evaluation sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from samestep.model.batch import Batch
from samestep.model.scorer import Value
from samestep.parallel.layout import Layout


@dataclass(frozen=True)
class LayoutScorer:
    """A `Scorer` for a model that is being trained."""

    layout: Layout
    context: int | None
    poll: Callable[[], None] = lambda: None

    @property
    def data_rank(self) -> int:
        return self.layout.data_rank

    @property
    def data_size(self) -> int:
        return self.layout.data_size

    def token_losses(
        self,
        input_ids: Tensor,
        targets: Tensor,
        position_ids: Tensor | None = None,
        visible: Tensor | None = None,
    ) -> Tensor:
        return self.layout.ask(Batch.of(input_ids, targets, position_ids, visible), "token_losses")

    def next_logits(self, input_ids: Tensor) -> Tensor:
        return self.layout.ask(Batch.of(input_ids, input_ids), "next_logits")

    def gather(self, value: Value) -> Sequence[Value]:
        team = self.layout.team
        return team.gather(value)[:: team.size // self.data_size]

    def check_stop(self) -> None:
        self.poll()
