"""A layout, as evaluation sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from samestep.model.batch import Batch
from samestep.model.objective import Want
from samestep.model.scorer import BatchScorer, Value
from samestep.parallel.layout import Layout


@dataclass(frozen=True)
class LayoutScorer(BatchScorer):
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

    def gather(self, value: Value) -> Sequence[Value]:
        team = self.layout.team
        return team.gather(value)[:: team.size // self.data_size]

    def check_stop(self) -> None:
        self.poll()

    def _ask(self, batch: Batch, want: Want) -> Tensor:
        return self.layout.ask(batch, want)
