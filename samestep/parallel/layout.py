"""The one interface that every layout offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.model.attention import attention_for_any_length
from samestep.model.building import ModelBuilder
from samestep.model.inputs import Inputs
from samestep.model.language_model import Want
from samestep.optim.optimizer import build_optimizer
from samestep.optim.scaling import LossScale
from samestep.parallel.launch import Launch
from samestep.parallel.micro_batching import MicroBatching
from samestep.parallel.world import World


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


class StepTooLarge(torch.OutOfMemoryError):
    """Raised on all processes together, when one has run out of memory. The step has left no trace."""


class Layout(ABC):
    """A model and its optimizer, spread over processes that all make the same calls."""

    # Whether a process can run out of memory without leaving the others waiting in a collective. `update`
    # then raises `StepTooLarge`, and `ask` can be called again by one process alone.
    survives_out_of_memory = False

    def __init__(
        self,
        builder: ModelBuilder,
        launch: Launch,
        world: World,
        batching: MicroBatching,
        scale: LossScale | None,
    ) -> None:
        self.launch = launch
        self.world = world
        self.batching = batching
        self.loss_scale = scale  # None unless the precision is fp16
        self.data_rank = world.rank // launch.stages
        self.data_size = launch.data_size
        self.description = ""  # anything more to tell the user
        self.eager_blocks = builder.eager_blocks

        self._recipe = builder.spec.recipe
        self._language_model = builder.language_model
        self._sums = torch.zeros(
            2, device=world.device
        )  # of this process's losses, as `LanguageModel` gives them
        self._build(builder)

    @abstractmethod
    def _build(self, builder: ModelBuilder) -> None:
        """Fill this process's share of the model, wrap it, and make its optimizer."""

    @abstractmethod
    def backward(self, batches: Sequence[Inputs], weight: float) -> None:
        """Add `weight` times the gradient of the summed loss."""

    @abstractmethod
    def update(self, rate_factor: float) -> Outcome:
        """Clip the step's whole gradient and apply it, unless it is not finite. Waits for the device once."""

    @abstractmethod
    def slices(self) -> list[Slice]:
        """All of the trained state that this process holds."""

    @abstractmethod
    def loaded(self, updates: int) -> None:
        """Take up what was written into the slices, and Adam's count of `updates`."""

    def ask(self, batch: Inputs, want: Want) -> Tensor:
        """An answer on the CPU, with no gradient or dropout."""
        self._language_model.eval()
        try:
            with torch.no_grad(), attention_for_any_length():
                return self._answer(batch.to(self.world.device), want).cpu()
        finally:
            self._language_model.train()

    def rebatch(self, batching: MicroBatching) -> None:
        """Take other micro-batches from now on. Called after `StepTooLarge`."""
        self.batching = batching

    def close(self) -> None:
        """Make the libraries let go of the model, so that its memory goes when this object does."""
        if self.world.accelerator:
            self.world.accelerator.free_memory()

    def _build_optimizer(self, builder: ModelBuilder, tensors: Mapping[str, Tensor]) -> torch.optim.Optimizer:
        return build_optimizer(
            tensors,
            builder.spec.meta_model,
            self._recipe.optim,
            self.world.device,
            self.launch.dtype,
            offload=self.launch.offload,
            fused="fused_optimizer" in builder.compute.fast_paths,
        )

    def _answer(self, batch: Inputs, want: Want) -> Tensor:
        return self._language_model(batch, want)

    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _step_totals(self, *more: Tensor) -> list[float]:
        """The step's two loss sums and `more` numbers, each summed over the processes."""
        totals = torch.cat([self._sums, *(number.reshape(1) for number in more)])
        self._sums.zero_()
        if self.world.size > 1:
            dist.all_reduce(totals)
        return totals.tolist()


def owners(shapes: dict[str, tuple[int, ...]], holders: int) -> dict[str, int]:
    """Deal out tensors that several processes hold whole, so that each owns about as many numbers."""
    loads, dealt = [0] * holders, {}
    for name in sorted(shapes, key=lambda name: -math.prod(shapes[name])):
        dealt[name] = loads.index(min(loads))
        loads[dealt[name]] += math.prod(shapes[name])
    return dealt
