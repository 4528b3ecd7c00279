"""Choosing the parameters that train: all of them, the biases, or LoRA adapters."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from samestep.config.training import Tuning
from samestep.errors import InputError, first_line, suggestion
from samestep.model.anatomy import LINEAR, blocks_of, expert_stacks
from samestep.model.expert_adapters import adapt_stack
from samestep.model.quantized import Packing
from samestep.model.scratch import drawing
from samestep.model.token_rows import train_rows
from samestep.model.transformers_internals import is_adapter_input, share_adapters

if TYPE_CHECKING:
    from peft import LoraConfig

# Their kernel reads that layer's weight past any adapter, so PEFT refuses it.
_FUSED_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


@dataclass(frozen=True)
class Additions:
    """What a run adds to its base model, with `auto` and an adapter's own settings worked out."""

    rank: int
    alpha: float
    targets: Sequence[str]
    experts: bool
    added_tokens: Sequence[int] = ()
    trained_tokens: Sequence[int] = ()

    @classmethod
    def of(cls, tuning: Tuning) -> Self:
        return cls(tuning.rank, tuning.alpha, tuning.targets, tuning.experts, [], [])

    @classmethod
    def recorded(cls, state: Mapping[str, Any], tuning: Tuning) -> Self:
        """As a checkpoint's state has them. The first release recorded none, and trained no token's rows."""
        try:
            return (
                TypeAdapter(cls).validate_python(state["additions"])
                if "additions" in state
                else cls.of(tuning)
            )
        except ValidationError:
            raise InputError(
                "the checkpoint's `additions` cannot be read, so it is not of this samestep."
            ) from None


def apply_tuning(meta_model: PreTrainedModel, tuning: Tuning, additions: Additions) -> None:
    """Freeze what does not train, and add any adapters of linear layers."""
    if tuning.method == "bias":
        chosen = _biases(meta_model, tuning.pattern)
        for name, parameter in meta_model.named_parameters():
            parameter.requires_grad_(name in chosen)
    elif tuning.method == "lora":
        from peft import inject_adapter_in_model

        config = lora_config(meta_model, tuning, additions)
        try:
            inject_adapter_in_model(config, meta_model, low_cpu_mem_usage=True)
        except ValueError as error:
            raise InputError(f"tuning.targets: PEFT cannot adapt them: {first_line(error)}") from None
        share_adapters(meta_model)


def extend_tuning(meta_model: PreTrainedModel, additions: Additions) -> None:
    """Add the adapters of fused experts, and the rows of tokens that train."""
    if additions.trained_tokens:
        train_rows(meta_model, additions.trained_tokens)
    if additions.experts and not expert_stacks(meta_model):
        raise InputError(
            f"tuning.experts: this {meta_model.config.model_type} has no fused experts. Set it to false: "
            "tuning.targets reaches those that are linear layers."
        )
    for stack in expert_stacks(meta_model) if additions.experts else []:
        adapt_stack(meta_model, stack, additions.rank, additions.alpha)


def packings_of(stock: PreTrainedModel, kind: str) -> dict[str, Packing]:
    """The matrices to quantize, by name: those of the blocks."""
    prefix, found = f"{blocks_of(stock)[0]}.", {}
    for name, layer in _adapted_layers(stock, []).items():
        is_transposed = isinstance(layer, Conv1D)
        shape = stock.get_parameter(f"{name}.weight").shape
        found[f"{name}.weight"] = Packing(kind, tuple(shape[::-1] if is_transposed else shape), is_transposed)
    found |= {name: Packing(kind, tuple(stock.get_parameter(name).shape)) for name in expert_stacks(stock)}
    return {name: packing for name, packing in found.items() if name.startswith(prefix)}


def lora_config(meta_model: PreTrainedModel, tuning: Tuning, additions: Additions) -> "LoraConfig":
    from peft import LoraConfig

    layers = _adapted_layers(meta_model, additions.targets)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=additions.rank,
        lora_alpha=additions.alpha,
        lora_dropout=tuning.dropout,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )


def initial_adapter(name: str, shape: torch.Size, seed: int) -> Tensor:
    """As PEFT starts one: the matmul of the two matrices is zero."""
    weight = torch.zeros(shape)
    if is_adapter_input(name):
        with drawing(seed, name):
            nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
    return weight


def _biases(meta_model: PreTrainedModel, pattern: str | None) -> set[str]:
    biases = [name for name, _ in meta_model.named_parameters() if name.rpartition(".")[2] == "bias"]
    if not biases:
        raise InputError(
            f"tuning.method: this {meta_model.config.model_type} model has no biases. Use lora or full."
        )
    try:
        chosen = {name for name in biases if re.search(pattern or "", name)}
    except re.error as error:
        raise InputError(f"tuning.pattern: {pattern!r} is no regular expression: {error}.") from None
    if not chosen:
        raise InputError(f"tuning.pattern: {pattern!r} matches no bias. They have names such as {biases[0]}.")
    return chosen


def _adapted_layers(meta_model: PreTrainedModel, targets: Sequence[str]) -> dict[str, nn.Module]:
    head = meta_model.get_output_embeddings()
    linear = {name: m for name, m in meta_model.named_modules() if isinstance(m, LINEAR) and m is not head}
    # A subclass is usually a router or the like, unless the model has no other kind, as Falcon.
    layers = {name: layer for name, layer in linear.items() if type(layer) in LINEAR} or linear
    if meta_model.config.model_type in _FUSED_OUT_PROJ:
        layers = {name: layer for name, layer in layers.items() if not name.endswith(".out_proj")}

    def matches(name: str, target: str) -> bool:
        return name == target or name.endswith(f".{target}")

    for target in targets:
        if not any(matches(name, target) for name in layers):
            known = sorted({name.rpartition(".")[2] for name in layers})
            raise InputError(
                f"tuning.targets: {target} is none of this model's linear layers ({', '.join(known)})."
                f"{suggestion(target, known)}"
            )
    return {name: layers[name] for name in layers if not targets or any(matches(name, t) for t in targets)}
