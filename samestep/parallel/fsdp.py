"""FSDP2: each process holds some rows of every parameter, and gathers a block to compute it."""

import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.distributed import group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from samestep.model.anatomy import blocks_of
from samestep.model.building import ModelBuilder
from samestep.model.inputs import Inputs
from samestep.model.language_model import Want
from samestep.optim.muon import Sharing
from samestep.parallel.stepping import Stepping


class Fsdp(Stepping):
    """Wrapped here, not by Accelerate, which on a CPU would put DDP in its place without a word."""

    def _build(self, builder: ModelBuilder) -> None:
        # Every micro-batch reduces its gradients, so they add up in fp32 and only as shards.
        mesh = init_device_mesh(self.world.device.type, (self.world.size,))
        policy = MixedPrecisionPolicy(self.launch.dtype, torch.float32, cast_forward_inputs=False)
        reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true") != "false"

        for block in blocks_of(builder.model)[1]:
            builder.materialize(block.parameters())
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
        builder.materialize(builder.model.parameters())
        fully_shard(self._language_model, mesh=mesh, mp_policy=policy)
        self._module = self._language_model

        # The optimizer gets the plain shards, so that any kernel can update them.
        shapes = builder.spec.trained_shapes
        self._sharded: dict[str, Any] = {name: builder.model.get_parameter(name) for name in shapes}
        shards = {name: parameter.detach().to_local() for name, parameter in self._sharded.items()}
        starts = {name: self._start_of(shape) for name, shape in shapes.items()}
        self._optimize(builder, shards, shards, Sharing(group.WORLD, sharded=True), starts)

    def _start_of(self, shape: tuple[int, ...]) -> int:
        first_row = min(math.ceil(shape[0] / self.world.size) * self.world.rank, shape[0])
        return first_row * math.prod(shape[1:])

    def _finish_gradients(self) -> None:
        for name, parameter in self._sharded.items():
            shard = self._tensors[name]
            if shard.numel() and shard.data_ptr() != parameter.detach().to_local().data_ptr():
                raise RuntimeError(f"FSDP moved {name}, so updates would no longer reach it")
            shard.grad = None if parameter.grad is None else parameter.grad.to_local()
            parameter.grad = None

    def _answer(self, batch: Inputs, want: Want) -> Tensor:
        try:
            return self._language_model(batch, want)
        finally:
            # Gathered weights wait for a backward pass, and would outlive an update or a load.
            for module in self._language_model.modules():
                if hasattr(module, "reshard"):
                    module.reshard()  # type: ignore[operator]
