"""FSDP2: each process holds some rows of every parameter, and gathers a block to compute it."""

import math
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from samestep.model.anatomy import blocks_of
from samestep.model.building import ModelBuilder
from samestep.model.inputs import Inputs
from samestep.model.language_model import Want
from samestep.optim.muon import Sharing
from samestep.optim.optimizer import Piece
from samestep.parallel.layout import Layout


class Fsdp(Layout):
    """Wrapped here, not by Accelerate, which on a CPU would put DDP in its place without a word."""

    def _place(self, builder: ModelBuilder) -> None:
        # Every micro-batch reduces its gradients, so they add up in fp32 and only as shards.
        mesh = init_device_mesh(self.world.device.type, (self.world.size,))
        policy = MixedPrecisionPolicy(self.launch.dtype, torch.float32, cast_forward_inputs=False)
        reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true") != "false"

        for block in blocks_of(builder.model)[1]:
            builder.materialize(block.parameters())
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
        builder.materialize(builder.model.parameters())
        fully_shard(self._model, mesh=mesh, mp_policy=policy)
        self._module = self._model

        # The optimizer gets the plain shards, so that any kernel can update them.
        shapes = builder.spec.trained_shapes
        self._sharded: list[Any] = [builder.model.get_parameter(name) for name in shapes]
        self.pieces = [
            Piece(name, nn.Parameter(parameter.detach().to_local().view(-1)), self._start_of(shape))
            for (name, shape), parameter in zip(shapes.items(), self._sharded, strict=True)
        ]
        self.sharing = Sharing(group.WORLD, sharded=True)

    def _start_of(self, shape: tuple[int, ...]) -> int:
        first_row = min(math.ceil(shape[0] / self.world.size) * self.world.rank, shape[0])
        return first_row * math.prod(shape[1:])

    def reduce_gradients(self) -> bool:
        for piece, parameter in zip(self.pieces, self._sharded, strict=True):
            if piece.weight.numel() and piece.weight.data_ptr() != parameter.detach().to_local().data_ptr():
                raise RuntimeError(f"FSDP moved {piece.name}, so updates would no longer reach it")
            piece.weight.grad = None if parameter.grad is None else parameter.grad.to_local().reshape(-1)
            parameter.grad = None
        return True

    def _answer(self, batch: Inputs, want: Want) -> Tensor:
        try:
            return self._model(batch, want)
        finally:
            # Gathered weights wait for a backward pass, and would outlive an update or a load.
            for module in self._model.modules():
                if hasattr(module, "reshard"):
                    module.reshard()  # type: ignore[operator]
