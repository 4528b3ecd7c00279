"""A model of the run's architecture, depth and width that costs little more than its activations.

Its weights are random and none is zero, so nothing in its code hides behind them. A large matrix has no
memory of its own, and a matmul with one is replaced by a far cheaper linear map. Each token still goes
through the model's own masks, positions, scans and routers, which is where architectures differ.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from samestep.model.meta import materialize
from samestep.model.torch_internals import TorchDispatchMode

WINDOW = 8
# Between the lengths of the two examples that are tried, since some rotations change with the longest.
_FIRST_CONTEXT = 16
MOST_REAL_NUMBERS = 1 << 16

# Lengths beyond which a model treats tokens otherwise: windows, chunks, and the keys that an indexer keeps.
_SPAN_KEY = re.compile(r"(window|(window|chunk)_size|local_attention|index_topk|indexer_budget|floor_scale)$")
# Each matmul's operator, and the place of its right operand among the arguments.
_MATMULS = {"mm": 1, "bmm": 1, "addmm": 2, "_grouped_mm": 1, "grouped_mm_fallback": 1}


def with_short_windows(config: PreTrainedConfig, seq_len: int = 0) -> PreTrainedConfig:
    """A copy in which a short row is longer than any window, and than any context that `seq_len` extends."""
    config = copy.deepcopy(config)
    settings = vars(config.get_text_config())
    for key, value in settings.items():
        if _SPAN_KEY.search(key) and type(value) is int and value > WINDOW:
            settings[key] = WINDOW

    rotary, key = settings.get("rope_parameters") or {}, "original_max_position_embeddings"
    for place in (settings, rotary, *(each for each in rotary.values() if isinstance(each, dict))):
        if _FIRST_CONTEXT < (place.get(key) or 0) < seq_len:
            place[key] = _FIRST_CONTEXT
    return config


@contextmanager
def standing_in(meta_model: PreTrainedModel) -> Iterator[None]:
    """Fill a meta_model, to be called inside this context and then thrown away."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for name, parameter in list(meta_model.named_parameters()):
            materialize(parameter, _drawn(name, parameter))
        for module in meta_model.modules():
            if hasattr(module, "layerdrop"):
                module.layerdrop = 0.0

        hollow = {p.untyped_storage().data_ptr() for p in meta_model.parameters() if _is_hollow(p)}
        with _CheapMatmuls(hollow) if hollow else nullcontext():
            yield


def zero(parameter: Tensor) -> None:
    torch.empty(0).set_(parameter.untyped_storage()).zero_()  # a large matrix's rows overlap


def _drawn(name: str, blank: nn.Parameter) -> Tensor:
    shape = blank.shape
    if len(shape) < 2:
        return torch.randn(shape) / 10 + (not name.endswith("bias"))

    size = max(min(shape[-2:]), 1) ** -0.5
    if shape.numel() <= MOST_REAL_NUMBERS:
        return torch.randn(shape) * size
    return (torch.randn(sum(shape)) * size).as_strided(shape, [1] * len(shape))  # each row is shifted by one


def _is_hollow(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() < tensor.nbytes


class _CheapMatmuls(TorchDispatchMode):
    """Works beneath autograd, which so records the matmuls as the model wrote them."""

    def __init__(self, hollow: set[int]) -> None:
        super().__init__()
        self._hollow = hollow

    def _is_large_weight(self, tensor: Tensor) -> bool:
        """Keys that are expanded for several heads look hollow too, and must stay as they are."""
        return _is_hollow(tensor) and tensor.untyped_storage().data_ptr() in self._hollow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        place = _MATMULS.get(name)
        if place is None or not self._is_large_weight(args[place]):
            return func(*args, **(kwargs or {}))

        # Each output is one input, times a factor whose mean square is 1.
        inputs, weight = args[place - 1], args[place]
        factors, width = weight[(0,) * (weight.ndim - 1)], weight.shape[-1]
        tiled = inputs.roll(1, -1).tile(-(-width // inputs.shape[-1]))
        return tiled[..., :width] * (factors / factors.square().mean().sqrt().clamp(min=1e-12))
