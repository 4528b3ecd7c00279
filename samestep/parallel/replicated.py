"""One process, or DDP: every process holds the whole model."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed import group
from torch.nn.parallel import DistributedDataParallel

from samestep.model.building import ModelBuilder
from samestep.model.device_memory import is_out_of_memory
from samestep.model.inputs import Inputs
from samestep.model.language_model import LanguageModel, StepLoss
from samestep.model.torch_internals import foreach_zero_
from samestep.optim.gradients import gradient_of
from samestep.optim.muon import Sharing
from samestep.optim.optimizer import Piece
from samestep.parallel.layout import Layout, owners
from samestep.parallel.micro_batching import MicroBatching


class Replicated(Layout):
    survives_out_of_memory = True

    def _place(self, builder: ModelBuilder) -> None:
        builder.materialize(builder.model.parameters())
        builder.keep_residual_in_fp32()

        accelerator, together = self.world.accelerator, self.world.size > 1
        shapes = builder.spec.trained_shapes
        owner, rank = owners(shapes, self.world.size), self.world.rank
        self.pieces = [
            Piece(name, builder.model.get_parameter(name), 0, owner[name] == rank) for name in shapes
        ]
        self.sharing = Sharing(group.WORLD if together else None)
        self._cuda_graphs = "cuda_graphs" in builder.compute.fast_paths
        self.publish_weights()  # so that DDP finds the gradients, and makes them views of its buckets

        self._survivor = _Survivor(self._model, (piece.weight for piece in self.pieces))
        self._module = accelerator.prepare(self._survivor) if accelerator else self._survivor
        if together and not isinstance(self._module, DistributedDataParallel):
            raise RuntimeError("Accelerate did not wrap the model in DDP, so the processes would train apart")

    def forward(self, batch: Inputs, loss: StepLoss) -> Tensor:
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return super().forward(batch, loss)

    def backward(self, loss: Tensor) -> None:
        survivor = self._survivor
        try:
            super().backward(loss)
        except RuntimeError as error:
            if not (is_out_of_memory(error) and survivor.awaited):  # with none, it was not in the model
                raise
            survivor.failed = True
            loss.detach_()  # lets go of the activations

        # DDP waits even for what these rows did not reach, such as an expert or a dropped layer.
        if survivor.awaited and (survivor.failed or self.world.size > 1):
            survivor.zero_loss().backward()

    def reduce_gradients(self) -> bool:
        [failures], self._survivor.failed = self.world.total(self._survivor.failed), False
        if failures:
            self.publish_weights()
        return not failures

    def publish_weights(self) -> None:
        # Gradients that are there at the peak anyway stay in place. Made anew, they would be a second copy
        # beside DDP's buckets, be overwritten by a CUDA graph's next replay, and break up a CPU's heap.
        if self.batching.accumulation_steps > 1 or self.world.size > 1:
            foreach_zero_([gradient_of(piece.weight) for piece in self.pieces])
        else:
            super().publish_weights()

    def rebatch(self, batching: MicroBatching) -> None:
        super().rebatch(batching)
        self.publish_weights()


class _Survivor(nn.Module):
    """A process that runs out of memory goes through the rest of the step, since DDP's others wait for it."""

    def __init__(self, model: LanguageModel, trained: Iterable[Tensor]) -> None:
        super().__init__()
        self.model = model
        self.failed = False
        self.awaited: set[int] = set()  # the ids of the parameters whose gradient this micro-batch still owes

        self._trained = {id(parameter): parameter for parameter in trained}
        arrived = self.awaited.discard  # a hook that held `self` would keep the model alive
        for parameter in self._trained.values():
            parameter.register_post_accumulate_grad_hook(lambda parameter: arrived(id(parameter)))

    def forward(self, batch: Inputs, loss: StepLoss) -> Tensor:
        self.awaited.update(self._trained)
        if not self.failed:
            try:
                return self.model(batch, loss)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self.failed = True
        return self.zero_loss()

    def zero_loss(self) -> Tensor:
        """It gives each awaited parameter a gradient of zero, and needs no activations."""
        return torch.stack([self._trained[key].sum() for key in self.awaited]).sum() * 0
