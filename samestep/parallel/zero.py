"""DeepSpeed ZeRO 1, 2 and 3. DeepSpeed reduces, clips and steps; the recipe tells it how."""

import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import group

from samestep.errors import InputError, first_line
from samestep.model.anatomy import blocks_of
from samestep.model.building import ModelBuilder
from samestep.model.inputs import Inputs
from samestep.model.language_model import Want
from samestep.optim.kernels import build, import_deepspeed
from samestep.optim.muon import MuonAdamW, Sharing
from samestep.optim.optimizer import moments_of, set_rate, start_state
from samestep.parallel.layout import Layout, Outcome, Slice
from samestep.parallel.shares import block_size
from samestep.parallel.zero_config import engine_config
from samestep.parallel.zero_partitions import partitions_of, publish_masters


class Zero(Layout):
    def _build(self, builder: ModelBuilder) -> None:
        deepspeed = import_deepspeed(self.world.device.type, "a ZeRO layout")
        _build_shared_memory_op(deepspeed)
        launch, model, spec = self.launch, builder.model, builder.spec
        config = engine_config(
            launch.deepspeed,
            self._recipe,
            launch.precision,
            rows=self.batching.rows,
            rounds=self.batching.accumulation_steps,
            processes=self.world.size,
            block=block_size(model),
        )
        try:
            with redirect_stdout(StringIO()):  # it reports each op that it loads
                deepspeed.init_distributed(verbose=False)
            deepspeed.DeepSpeedConfig(config)
        except (ValueError, AssertionError) as error:
            raise InputError(f"DeepSpeed refuses its config: {' '.join(str(error).split())[:300]}") from None

        for part in [*blocks_of(model)[1], model]:
            fresh = [parameter for parameter in part.parameters() if parameter.is_meta]
            builder.materialize(fresh, launch.dtype)
            if launch.name == "zero3":
                deepspeed.zero.Init(nn.ParameterList(fresh), config_dict_or_path=config, dtype=launch.dtype)

        tensors: dict[str, Tensor] = {name: model.get_parameter(name) for name in spec.trained_shapes}
        self._optimizer = self._build_optimizer(builder, tensors)
        self._engine = self._start(deepspeed, config)
        self._partitions = partitions_of(self._engine, tensors, spec.trained_shapes)

        if isinstance(self._optimizer, MuonAdamW):
            spans = {id(partition.master): partition.spans for partition in self._partitions}
            self._optimizer.spans_of = lambda tensor: spans[id(tensor)]
            self._optimizer.sharing = Sharing(group.WORLD, sharded=True)

        if any(partition.master.dtype != torch.float32 for partition in self._partitions):
            raise InputError("the DeepSpeed config asks for half-precision master weights. Remove that key.")
        if self.loss_scale:  # its own rule has a hysteresis, and gives up at the floor
            self._engine.optimizer.loss_scaler.update_scale = lambda overflow: None

        self._start_state(0)
        if launch.dtype != torch.float32 and not builder.resuming:
            self._unround_masters(builder)

    def _start(self, deepspeed: Any, config: dict[str, Any]) -> Any:
        # DeepSpeed casts the whole module to half precision, which would round the rotary frequencies.
        buffers = [
            (m, name, b) for m in self._language_model.modules() for name, b in m.named_buffers(recurse=False)
        ]
        kept = [buffer.clone() for *_, buffer in buffers]
        try:
            engine, *_ = deepspeed.initialize(
                model=self._language_model, optimizer=self._optimizer, config=config
            )
        except AssertionError as error:
            raise InputError(f"DeepSpeed refuses its config: {first_line(error)}") from None
        for (module, name, _), buffer in zip(buffers, kept, strict=True):
            setattr(module, name, buffer)

        if (
            f"zero{engine.zero_optimization_stage()}" != self.launch.name
            or engine.dp_world_size != self.world.size
            or engine.optimizer.optimizer is not self._optimizer
        ):
            raise RuntimeError(f"DeepSpeed did not start as {self.launch}")
        return engine

    def _unround_masters(self, builder: ModelBuilder) -> None:
        """DeepSpeed made them from the half-precision weights."""
        held = {piece.name: piece for piece in self.slices()}
        for name in builder.spec.trained_shapes:  # in the model's order, so each block is drawn once
            if piece := held.get(name):
                master = piece.tensors["weight"]
                master.copy_(builder.spec.initial(name).flatten().narrow(0, piece.start, len(master)))

    def backward(self, batches: Sequence[Inputs], weight: float) -> None:
        # DeepSpeed averages over the processes and the rounds. In fp16 its scale undoes the first, so that
        # gradients overflow where they do on one process.
        unit = 1.0
        if self.loss_scale:
            unit = self._engine.optimizer.loss_scaler.cur_scale = self._scale() / self.data_size
        loss, sums = self._engine(batches[0].to(self.world.device), "loss", weight * unit * self.data_size)
        self._engine.backward(loss * (self.batching.accumulation_steps / unit))
        self._sums += sums
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()  # only counts the round

    def update(self, rate_factor: float) -> Outcome:
        set_rate(self._optimizer, rate_factor)
        self._engine.step()

        applied = not self._engine.optimizer.overflow
        norm = float(self._engine.get_global_grad_norm()) if applied else math.inf
        if self.loss_scale:
            self.loss_scale = self.loss_scale.after(overflow=not applied)
        loss, aux_loss = self._step_totals()
        return Outcome(loss, aux_loss, norm, applied)

    def close(self) -> None:
        self._engine.destroy()
        super().close()

    def _answer(self, batch: Inputs, want: Want) -> Tensor:
        return self._engine(batch, want)

    def slices(self) -> list[Slice]:
        slices = []
        for partition in self._partitions:
            flat = {"weight": partition.master.detach(), **moments_of(self._optimizer, partition.master)}
            for span in partition.spans:
                if span.length:
                    views = {key: tensor.narrow(0, span.offset, span.length) for key, tensor in flat.items()}
                    slices.append(Slice(span.name, span.start, views))
        return slices

    def loaded(self, updates: int) -> None:
        self._start_state(updates)
        publish_masters(self._engine)

    def _start_state(self, updates: int) -> None:
        for partition in self._partitions:
            start_state(
                self._optimizer, partition.master, self._optimizer.param_groups[partition.group], updates
            )


def _build_shared_memory_op(deepspeed: Any) -> None:
    """On a CPU, DeepSpeed would otherwise build it itself, with no guard against an earlier, killed build."""
    builder = deepspeed.get_accelerator().create_op_builder("ShareMemCommBuilder")
    if builder and deepspeed.ops.__compatible_ops__.get(builder.NAME):
        build(builder)
