"""Stock models whose parameters have a shape but no memory, and giving them some."""

import copy

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from samestep.errors import InputError, first_line
from samestep.model.remote_code import RemoteCode


def build_meta(config: PreTrainedConfig, code: RemoteCode | None = None) -> PreTrainedModel:
    """Its buffers are real."""
    own = copy.deepcopy(config)
    try:
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            if code:
                model = code.model_class._from_config(own, dtype=torch.float32)
            else:
                model = AutoModelForCausalLM.from_config(own, dtype=torch.float32, trust_remote_code=False)
    except (ValueError, TypeError, KeyError, AssertionError, ArithmeticError, RuntimeError) as error:
        kind = config.model_type
        raise InputError(f"model.config: no {kind} can be built from it: {first_line(error)}") from None
    if hasattr(model.config, "rescale_every"):  # or RWKV divides its weights in place when it is evaluated
        model.config.rescale_every = 0
    model.tie_weights()
    return model


def materialize(parameter: nn.Parameter, value: Tensor) -> None:
    """Give a meta model's parameter its memory. It stays the same object, so tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))


def as_constructed(config: PreTrainedConfig, kind: type[nn.Module], own_name: str) -> dict[str, Tensor]:
    """What each module of a `kind` first puts in one of its parameters, by name. NaN for nothing."""
    values: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if type(module) is kind and name == own_name and not parameter.is_meta:
            values[module] = parameter.detach().float()

    strict, warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=True)  # which makes `torch.empty` give NaN
    try:
        with register_module_parameter_registration_hook(keep):
            model = build_meta(config)
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=warns)
    return {f"{name}.{own_name}".lstrip("."): values[m] for name, m in model.named_modules() if m in values}
