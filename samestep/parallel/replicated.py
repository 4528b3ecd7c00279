"""One process, or DDP: every process holds the whole model."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed import group
from torch.nn.parallel import DistributedDataParallel

from samestep.model.building import ModelBuilder
from samestep.model.device_memory import is_out_of_memory
from samestep.model.inputs import Inputs
from samestep.model.language_model import LanguageModel, Want
from samestep.optim.muon import Sharing
from samestep.parallel.layout import StepTooLarge, owners
from samestep.parallel.micro_batching import MicroBatching
from samestep.parallel.stepping import Stepping, gradient_of


class Replicated(Stepping):
    survives_out_of_memory = True

    def _build(self, builder: ModelBuilder) -> None:
        builder.materialize(builder.model.parameters())
        builder.keep_residual_in_fp32()

        shapes = builder.spec.trained_shapes
        self._tensors = {name: builder.model.get_parameter(name) for name in shapes}
        self._cuda_graphs = "cuda_graphs" in builder.compute.fast_paths
        self._clear_gradients()  # so that DDP finds them, and makes them views of its buckets

        accelerator, together = self.world.accelerator, self.world.size > 1
        self._survivor = _Survivor(self._language_model, self._tensors.values())
        self._module = accelerator.prepare(self._survivor) if accelerator else self._survivor
        if together and not isinstance(self._module, DistributedDataParallel):
            raise RuntimeError("Accelerate did not wrap the model in DDP, so the processes would train apart")

        owned = [name for name, owner in owners(shapes, self.world.size).items() if owner == self.world.rank]
        sharing = Sharing(group.WORLD if together else None)
        self._optimize(builder, self._tensors, dict.fromkeys(owned), sharing)

    def backward(self, batches: Sequence[Inputs], weight: float) -> None:
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()

        survivor = self._survivor
        survivor.awaited.clear()
        try:
            super().backward(batches, weight)
        except RuntimeError as error:
            if not (is_out_of_memory(error) and survivor.awaited):  # with none, it was not in the model
                raise
            survivor.failed = True

        # DDP waits even for what these rows did not reach, such as an expert or a dropped layer.
        if survivor.awaited and (survivor.failed or self.world.size > 1):
            survivor.stand_in().backward()  # only here has an error let go of the activations

    def rebatch(self, batching: MicroBatching) -> None:
        super().rebatch(batching)
        self._clear_gradients()
        if self.world.accelerator:
            self.world.accelerator.step = 0  # its count of micro-batches says which is a step's last

    def _finish_gradients(self) -> None:
        if self.world.total(self._survivor.failed)[0]:
            self._survivor.failed = False
            self._sums.zero_()
            self._clear_gradients()
            raise StepTooLarge("out of memory")

    def _clear_gradients(self) -> None:
        # Gradients that are there at the peak anyway stay in place. Made anew, they would be a second copy
        # beside DDP's buckets, be overwritten by a CUDA graph's next replay, and break up a CPU's heap.
        if self.batching.accumulation_steps > 1 or self.world.size > 1:
            torch._foreach_zero_([gradient_of(tensor) for tensor in self._tensors.values()])
        else:
            super()._clear_gradients()


class _Survivor(nn.Module):
    """A process that runs out of memory goes through the rest of the step, since DDP's others wait for it."""

    def __init__(self, language_model: LanguageModel, trained: Iterable[Tensor]) -> None:
        super().__init__()
        self.language_model = language_model
        self.failed = False
        self.awaited: set[int] = set()  # the ids of the parameters whose gradient this micro-batch still owes

        self._trained = {id(parameter): parameter for parameter in trained}
        arrived = self.awaited.discard  # a hook that held `self` would keep the model alive
        for parameter in self._trained.values():
            parameter.register_post_accumulate_grad_hook(lambda parameter: arrived(id(parameter)))

    def forward(self, batch: Inputs, want: Want, scale: float) -> tuple[Tensor, Tensor]:
        self.awaited.update(self._trained)
        if not self.failed:
            try:
                return self.language_model(batch, want, scale)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self.failed = True

        loss = self.stand_in()
        return loss, loss.new_zeros(2)

    def stand_in(self) -> Tensor:
        """A loss that gives each awaited parameter a gradient of zero, and needs no activations."""
        return torch.stack([self._trained[key].sum() for key in self.awaited]).sum() * 0
