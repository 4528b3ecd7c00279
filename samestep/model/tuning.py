"""Choosing the parameters that train: all of them, the biases, or LoRA adapters."""

import math
import re
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from samestep.config.training import Tuning
from samestep.errors import InputError, first_line, suggestion
from samestep.model.anatomy import LINEAR
from samestep.model.scratch import drawing
from samestep.model.transformers_internals import is_adapter_input, share_adapters

if TYPE_CHECKING:
    from peft import LoraConfig

# Their kernel reads that layer's weight past any adapter, so PEFT refuses it.
_FUSED_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def apply_tuning(meta_model: PreTrainedModel, tuning: Tuning) -> None:
    """Freeze what does not train, and add any adapters."""
    if tuning.method == "bias":
        chosen = _biases(meta_model, tuning.pattern)
        for name, parameter in meta_model.named_parameters():
            parameter.requires_grad_(name in chosen)
    elif tuning.method == "lora":
        from peft import inject_adapter_in_model

        config = lora_config(meta_model, tuning)
        try:
            inject_adapter_in_model(config, meta_model, low_cpu_mem_usage=True)
        except ValueError as error:
            raise InputError(f"tuning.targets: PEFT cannot adapt them: {first_line(error)}") from None
        share_adapters(meta_model)


def lora_config(meta_model: PreTrainedModel, tuning: Tuning) -> "LoraConfig":
    from peft import LoraConfig

    layers = _adapted_layers(meta_model, tuning.targets)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.rank,
        lora_alpha=tuning.alpha,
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


def _adapted_layers(meta_model: PreTrainedModel, targets: list[str]) -> dict[str, nn.Module]:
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
