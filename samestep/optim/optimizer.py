"""Building an optimizer, and setting its rate and its state."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from transformers import PreTrainedModel

from samestep.config.training import Optim
from samestep.errors import InputError
from samestep.optim.groups import ADAM_STATE, MUON_STATE, Group, parameter_groups
from samestep.optim.kernels import deepspeed_adam, has_deepspeed
from samestep.optim.muon import MuonAdamW
from samestep.optim.orthogonal import Form


def build_optimizer(
    tensors: Mapping[str, Tensor],
    meta_model: PreTrainedModel,
    optim: Optim,
    device: torch.device,
    dtype: torch.dtype,
    *,
    offload: bool = False,
    fused: bool = True,
) -> Optimizer:
    """An optimizer for `tensors`: this process's trained parameters, or its shards of them, by name."""
    groups = parameter_groups(meta_model, optim)
    settings: list[dict[str, Any]] = [
        {
            "params": _held(group, tensors),
            "lr": group.peak_lr,
            "peak_lr": group.peak_lr,
            "weight_decay": group.weight_decay,
            "muon": group.muon,
        }
        for group in groups
    ]
    adam: dict[str, Any] = {"lr": optim.lr, "betas": optim.betas, "eps": optim.eps}

    if optim.name == "muon":
        forms = {name: Form.of(meta_model, name) for group in groups if group.muon for name in group.names}
        # Few CPUs multiply bf16 fast, and the iteration would overflow fp16.
        half = device.type == "cuda" and dtype == torch.bfloat16
        return MuonAdamW(settings, optim.muon, forms, dtype if half else torch.float32, fused=fused, **adam)

    kind = fused_adamw(optim, device, offload=offload) if fused else AdamW
    return kind(settings, **adam)


def fused_adamw(optim: Optim, device: torch.device, *, offload: bool) -> Callable[..., Optimizer]:
    """The AdamW of `optim.implementation`, which takes the arguments of torch's."""
    if optim.name == "muon":
        if optim.implementation == "deepspeed":
            raise InputError("optim.implementation: muon runs on torch's kernels. Set it to auto or torch.")
    elif kind := _deepspeed_kind(optim, device, offload):
        return partial(kind, **{"adamw_mode" if offload else "adam_w_mode": True})
    return partial(AdamW, fused=True)


def _held(group: Group, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    # On CUDA, an empty shard makes FusedAdam skip its neighbours. Muon needs it, to join in the collectives.
    held = [tensors[name] for name in group.names if name in tensors]
    # ZeRO-3's parameters only look empty.
    return [tensor for tensor in held if group.muon or tensor.numel() or hasattr(tensor, "ds_numel")]


def _deepspeed_kind(optim: Optim, device: torch.device, offload: bool) -> Any:
    if optim.implementation == "deepspeed" or (optim.implementation == "auto" and offload):
        return deepspeed_adam(device, "optim.implementation", offload=offload)
    if optim.implementation == "auto" and device.type == "cuda" and has_deepspeed():
        with suppress(InputError):
            return deepspeed_adam(device, "optim.implementation", offload=False)
    return None


def set_rate(optimizer: Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor


def start_state(optimizer: Optimizer, tensor: Tensor, group: Mapping[str, Any], updates: int) -> None:
    """Give a tensor of `group` zeroed moments, to load into, and Adam's count of `updates`."""
    state = optimizer.state[tensor]
    for key in MUON_STATE if group["muon"] else ADAM_STATE:
        if key not in state:
            state[key] = torch.zeros_like(tensor)
    if not group["muon"]:
        device = tensor.device if group.get("fused") else "cpu"
        counts_in_tensors = isinstance(optimizer, AdamW)
        state["step"] = torch.tensor(float(updates), device=device) if counts_in_tensors else updates


def moments_of(optimizer: Optimizer, tensor: Tensor) -> dict[str, Tensor]:
    state = optimizer.state[tensor]
    return {key: state[key] for key in (*ADAM_STATE, *MUON_STATE) if key in state}
