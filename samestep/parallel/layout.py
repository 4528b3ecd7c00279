"""The one interface that every layout offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.model.assembly import Assembly
from samestep.model.batch import Batch
from samestep.model.objective import Want
from samestep.optim.scaling import LossScale
from samestep.parallel.launch import Launch
from samestep.parallel.split import Split
from samestep.parallel.team import Team


@dataclass(frozen=True)
class Slice:
    """A stretch of one trained parameter, flattened, as live views of this process's memory."""

    name: str
    start: int
    tensors: dict[str, Tensor]  # "weight", the fp32 master, and the optimizer's moments by their keys
    owned: bool = True  # of the processes that hold this stretch, just one owns it


@dataclass(frozen=True)
class Outcome:
    """What a step came to, over all processes."""

    loss_sum: float
    aux_loss_sum: float
    grad_norm: float  # before clipping
    applied: bool


class Layout(ABC):
    """A model and its optimizer, spread over a team. All processes make the same calls, in the same order."""

    def __init__(
        self, assembly: Assembly, launch: Launch, team: Team, split: Split, scale: LossScale | None
    ) -> None:
        self.launch = launch
        self.team = team
        self.split = split
        self.loss_scale = scale  # None unless the precision is fp16
        self.data_rank = team.rank // launch.stages
        self.data_size = launch.data_size
        self.description = ""  # anything more to tell the user

        self._recipe = assembly.blueprint.recipe
        self._objective = assembly.objective
        self._sums = torch.zeros(2, device=team.device)  # of this process's losses, as `Objective` gives them
        self._build(assembly)

    @abstractmethod
    def _build(self, assembly: Assembly) -> None:
        """Fill this process's share of the model, wrap it, and make its optimizer."""

    @abstractmethod
    def backward(self, batches: Sequence[Batch], weight: float) -> None:
        """Add `weight` times the gradient of the summed loss. Called `split.rounds` times in a step."""

    @abstractmethod
    def update(self, rate_factor: float) -> Outcome:
        """Clip the step's whole gradient and apply it, unless it is not finite. Waits for the device once."""

    @abstractmethod
    def slices(self) -> list[Slice]:
        """All of the trained state that this process holds."""

    @abstractmethod
    def loaded(self, updates: int) -> None:
        """Take up what was written into the slices, and Adam's count of `updates`."""

    def ask(self, batch: Batch, want: Want) -> Tensor:
        """An answer on the CPU, with no gradient or dropout."""
        # Evaluation has many shapes, and compiling for each would cost more than it saves.
        self._objective.eval()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                return self._answer(batch.to(self.team.device), want).cpu()
        finally:
            self._objective.train()

    def _answer(self, batch: Batch, want: Want) -> Tensor:
        return self._objective(batch, want)

    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _step_totals(self, *more: Tensor) -> list[float]:
        """The step's two loss sums and `more` numbers, each summed over the processes."""
        totals = torch.cat([self._sums, *(number.reshape(1) for number in more)])
        self._sums.zero_()
        if self.team.size > 1:
            dist.all_reduce(totals)
        return totals.tolist()


def owners(shapes: dict[str, tuple[int, ...]], holders: int) -> dict[str, int]:
    """Deal out tensors that several processes hold whole, so that each owns about as many numbers."""
    loads, dealt = [0] * holders, {}
    for name in sorted(shapes, key=lambda name: -math.prod(shapes[name])):
        dealt[name] = loads.index(min(loads))
        loads[dealt[name]] += math.prod(shapes[name])
    return dealt
