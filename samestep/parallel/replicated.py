"""One process, or DDP: every process holds the whole model."""

import torch
from torch import Tensor
from torch.distributed import group
from torch.nn.parallel import DistributedDataParallel

from samestep.model.assembly import Assembly
from samestep.optim.muon import Sharing
from samestep.parallel.layout import owners
from samestep.parallel.stepping import Stepping, gradient_of


class Replicated(Stepping):
    def _build(self, assembly: Assembly) -> None:
        assembly.fill(assembly.model.parameters())
        assembly.keep_residual_in_fp32()

        accelerator, together = self.team.accelerator, self.team.size > 1
        self._module = accelerator.prepare(self._objective) if accelerator else self._objective
        if together and not isinstance(self._module, DistributedDataParallel):
            raise RuntimeError("Accelerate did not wrap the model in DDP, so the processes would train apart")

        shapes = assembly.blueprint.trained_shapes
        tensors: dict[str, Tensor] = {name: assembly.model.get_parameter(name) for name in shapes}
        owned = [name for name, owner in owners(shapes, self.team.size).items() if owner == self.team.rank]
        self._optimize(assembly, tensors, dict.fromkeys(owned), Sharing(group.WORLD if together else None))
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        # Accumulated gradients are there at the peak anyway. Made anew among a step's activations, they
        # would break up a CPU's heap.
        if self.split.rounds > 1 and self.team.device.type == "cpu":
            torch._foreach_zero_([gradient_of(tensor) for tensor in self._tensors.values()])
        else:
            super()._clear_gradients()
