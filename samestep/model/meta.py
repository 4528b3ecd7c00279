"""Stock models whose parameters have a shape but no memory, and giving them some."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from samestep.errors import InputError, first_line
from samestep.model.custom import complete, is_custom
from samestep.model.remote_code import RemoteCode
from samestep.model.transformers_internals import INITIALISING, declared_ties, from_config

_ASSIGNMENTS = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def build_meta(config: PreTrainedConfig, code: RemoteCode | None = None) -> PreTrainedModel:
    """Its buffers are real."""
    own = copy.deepcopy(config)
    try:
        with _parameters_on_meta(), torch.random.fork_rng(devices=[]):
            if code:
                model = from_config(code.model_class, own)
            else:
                model = AutoModelForCausalLM.from_config(own, dtype=torch.float32, trust_remote_code=False)
    except (ValueError, TypeError, KeyError, AssertionError, ArithmeticError, RuntimeError) as error:
        kind = config.model_type
        raise InputError(f"model.config: no {kind} can be built from it: {first_line(error)}") from None
    if hasattr(model.config, "rescale_every"):  # or RWKV divides its weights in place when it is evaluated
        model.config.rescale_every = 0
    model.tie_weights()
    if is_custom(model):
        complete(model)
    return model


def materialize(parameter: nn.Parameter, value: Tensor) -> None:
    """Give a meta model's parameter its memory. It stays the same object, so tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))


def as_constructed(meta_model: PreTrainedModel, kind: type[nn.Module], own_name: str) -> dict[str, Tensor]:
    """What each module of a `kind` first puts in one of its parameters, by name. NaN for nothing."""
    values: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if type(module) is kind and name == own_name and not parameter.is_meta:
            values[module] = parameter.detach().float()

    with _empty_as_nan(), register_module_parameter_registration_hook(keep), _parameters_on_meta():
        model = _another(meta_model)
    return {f"{name}.{own_name}".lstrip("."): values[m] for name, m in model.named_modules() if m in values}


def constructed_whole(meta_model: PreTrainedModel) -> dict[str, Tensor]:
    """All that such a model holds when it is really built. NaN for what nothing sets."""
    with _empty_as_nan():
        return _another(meta_model).state_dict()


def initialises_itself(meta_model: PreTrainedModel) -> bool:
    """Whether the constructor has the last word on some weight, so that `_init_weights` is not the whole."""
    if declared_ties(meta_model) is None:
        return True
    with torch.random.fork_rng(devices=[]), _parameters_on_meta(), _Writes() as writes:
        _another(meta_model)
    return writes.found


def _another(meta_model: PreTrainedModel) -> PreTrainedModel:
    return from_config(type(meta_model), copy.deepcopy(meta_model.config))


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Accelerate's `init_empty_weights` would untie the weights that a constructor ties by assignment."""
    blanks = WeakIdKeyDictionary()

    def blank(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return parameter
        return blanks.setdefault(parameter, nn.Parameter(parameter.to("meta"), parameter.requires_grad))

    with register_module_parameter_registration_hook(blank):
        yield


@contextmanager
def _empty_as_nan() -> Iterator[None]:
    strict, warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=True)  # which makes `torch.empty` give NaN
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=warns)


class _Writes(TorchFunctionMode):
    """Sees a write to a meta tensor that is neither a rule of `_init_weights` nor a torch layer's default."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, Tensor) and target.is_meta:
            callers = [
                (f.f_globals.get("__name__", ""), f.f_code.co_name) for f, _ in traceback.walk_stack(None)
            ]
            in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
            # Some of torch's initialisers only look at a meta tensor, and return.
            writes = in_place or any(module == "torch.nn.init" for module, _ in callers)
            known = any(
                caller == INITIALISING
                or (module.startswith("torch.") and caller.endswith("reset_parameters"))
                for module, caller in callers
            )
            self.found |= writes and not known
        return func(*args, **kwargs)
