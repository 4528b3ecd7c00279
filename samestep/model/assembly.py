"""Turning a blueprint into a model that trains, on the fast path."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from samestep.errors import InputError
from samestep.model.activations import fuse_gelu
from samestep.model.anatomy import blocks_of
from samestep.model.attention import use_unmasked_attention
from samestep.model.blueprint import Blueprint, fill
from samestep.model.objective import Objective


@dataclass(frozen=True)
class Compute:
    """How a run's arithmetic is done. None of it changes the step beyond rounding."""

    device: torch.device
    dtype: torch.dtype
    frozen_dtype: torch.dtype
    compiled: bool


class Assembly:
    """A skeleton to be filled a part at a time, so that a layout can shard each before the next exists."""

    def __init__(self, blueprint: Blueprint, compute: Compute, *, resuming: bool) -> None:
        self.blueprint = blueprint
        self.compute = compute
        self.resuming = resuming

        self.model = model = blueprint.skeleton().train()
        self.objective = Objective(model, compute.dtype, compiled=compute.compiled)
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}

        stored = blueprint.stored_buffers()
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            owner, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(owner), own_name, stored.get(name, buffer).to(compute.device))
        _speed_up(model, blueprint, compute)

    def name_of(self, parameter: nn.Parameter) -> str:
        return self._names[id(parameter)]

    def fill(self, parameters: Iterable[nn.Parameter], dtype: torch.dtype | None = None) -> None:
        """Give memory and values to those of `parameters` that have none yet."""
        for parameter in list(parameters):
            if not parameter.is_meta:
                continue
            # Frozen vectors stay fp32, since a norm's gain and its bias must be of one type.
            frozen_matrix = not parameter.requires_grad and parameter.ndim >= 2
            held_as = dtype or (self.compute.frozen_dtype if frozen_matrix else torch.float32)

            from_checkpoint = self.resuming and parameter.requires_grad
            value = (
                torch.zeros(parameter.shape)
                if from_checkpoint
                else self.blueprint.initial(self.name_of(parameter))
            )
            fill(parameter, value.to(self.compute.device, held_as))

    def keep_residual_in_fp32(self) -> None:
        """Embeddings frozen in half precision would otherwise make every later sum half precision too."""
        for module in self.model.modules():
            if isinstance(module, nn.Embedding) and module.weight.dtype != torch.float32:
                module.register_forward_hook(_as_fp32)


def _as_fp32(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.float()


def _speed_up(model: PreTrainedModel, blueprint: Blueprint, compute: Compute) -> None:
    settings = blueprint.recipe.train
    use_unmasked_attention(model)
    fuse_gelu(model)

    if settings.activation_checkpointing:
        _recompute_activations(model)

    if compute.compiled:
        options = dict(torch._inductor.list_mode_options(settings.compile_mode))
        if settings.coordinate_descent_tuning:
            options["coordinate_descent_tuning"] = True
        # The blocks are alike, so one is compiled and the rest reuse it.
        for block in blocks_of(model)[1]:
            block.compile(options=options, dynamic=False)


def _recompute_activations(model: PreTrainedModel) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    try:
        enable({"use_reentrant": False})  # the reentrant kind loses gradients behind frozen embeddings
    except ValueError:
        kind = model.config.model_type
        raise InputError(f"train.activation_checkpointing: {kind} models do not support it.") from None
