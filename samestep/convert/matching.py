"""Holding a checkpoint's tensors against those a model needs. Transformers would fill a gap at random."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from samestep.convert.saved import Tensors
from samestep.errors import InputError

Shapes = Mapping[str, tuple[int, ...]]


def empty_model(config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def shapes_of(model: PreTrainedModel) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def require_match(tensors: Tensors, expected: Shapes, path: Path, model: str) -> None:
    """Refuse a missing, surplus, misshapen or quantised tensor by name. `model` says what was expected."""
    missing = [name for name in expected if name not in tensors]
    surplus = [name for name in tensors if name not in expected]
    if missing or surplus:
        faults = [
            f"{kind} {_some(names)}"
            for kind, names in [("lacks", missing), ("has surplus", surplus)]
            if names
        ]
        raise InputError(
            f"{path}: {', and '.join(faults)}, so it is not {model}. Check the file and its config."
        )

    for name, shape in expected.items():
        if (found := tuple(tensors[name].shape)) != shape:
            raise InputError(f"{path}: {name} has shape {found}, but in {model} it has {shape}.")
        if not tensors[name].is_floating_point():
            raise InputError(f"{path}: {name} is {tensors[name].dtype}. Save the weights unquantised.")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
