"""Fused experts under LoRA: their stacked weights are put together for each call, adapted and unquantized."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samestep.model.anatomy import mix_in, owner_of
from samestep.model.quantized import Packing
from samestep.model.torch_internals import shadowing


class _Experts(nn.Module):
    lora_scales: dict[str, float]  # by stack
    packings: dict[str, Packing]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._with_stacks(*args, **kwargs)
        # Kept for the backward pass, the stacks of all layers would be another copy of most of the model.
        return checkpoint(self._with_stacks, *args, use_reentrant=False, **kwargs)

    def _with_stacks(self, *args: Any, **kwargs: Any) -> Any:
        stacks = {name: getattr(self, name) for name in self.lora_scales}
        stacks |= {name: packing.unpack(getattr(self, name)) for name, packing in self.packings.items()}
        for name, scale in self.lora_scales.items():
            down, up = (getattr(self, own) for own in stack_adapter_names(name))
            change = stack_change(self, down * scale, up, len(stacks[name]))
            stacks[name] = stacks[name] + change.to(stacks[name].dtype)
        with shadowing(self, **stacks):
            return super().forward(*args, **kwargs)


def stack_adapter_names(stack: str) -> tuple[str, str]:
    """The two matrices are parameters of the experts' own module, so that ZeRO-3 gathers them with it."""
    place, dot, name = stack.rpartition(".")
    return f"{place}{dot}lora_A_{name}", f"{place}{dot}lora_B_{name}"


def stack_change(experts: nn.Module, down: Tensor, up: Tensor, count: int) -> Tensor:
    """From PEFT's shapes, [experts * rank, inputs] and [outputs, rank * experts], to the stack's."""
    change = up.unflatten(1, (-1, count)).permute(2, 0, 1) @ down.unflatten(0, (count, -1))
    return change.mT if _has_inputs_first(experts) else change


def adapt_stack(meta_model: nn.Module, stack: str, rank: int, alpha: float) -> None:
    experts, name = _taken_over(owner_of(meta_model, stack)), stack.rpartition(".")[2]
    weight = meta_model.get_parameter(stack)
    count, outputs, inputs = (weight.mT if _has_inputs_first(experts) else weight).shape

    shapes = (count * rank, inputs), (outputs, rank * count)
    for own, shape in zip(stack_adapter_names(name), shapes, strict=True):
        experts.register_parameter(own, nn.Parameter(weight.new_empty(shape)))
    experts.lora_scales[name] = alpha / rank


def quantize_stack(experts: nn.Module, name: str, packing: Packing) -> None:
    _taken_over(experts).packings[name] = packing


def _taken_over(experts: Any) -> _Experts:
    if not isinstance(experts, _Experts):
        mix_in(experts, _Experts)
        experts.lora_scales, experts.packings = {}, {}
    return experts


def _has_inputs_first(experts: nn.Module) -> bool:
    return getattr(experts, "is_transposed", False)
