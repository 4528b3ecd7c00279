"""Holding a checkpoint's tensors against those a model needs. Transformers would fill a gap at random."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from samestep.convert.saved import Saved, Tensors
from samestep.errors import InputError, first_line
from samestep.files import refuse_url

Shapes = Mapping[str, tuple[int, ...]]


def as_configured(saved: Saved, name: str) -> tuple[PreTrainedConfig, Tensors]:
    """A state dict under Transformers' own names, such as a Llama's, with the config that it lacks."""
    refuse_url(name, "--config")
    if name.endswith(".json") and not os.path.exists(name):  # noqa: PTH110
        raise InputError(f"--config: there is no file {name}. Name the model's config.json.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        model = empty_model(config)
    except Exception as error:  # each architecture checks its settings in its own way
        raise InputError(
            f"--config: {name} describes no causal language model ({first_line(error).rstrip('.')}). "
            'Name a Transformers config.json, which holds a line such as "model_type": "llama".'
        ) from None

    tensors = dict(saved.tensors)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    for copy, original in ties.items():
        if kept := [tensors[tied] for tied in (original, copy) if tied in tensors]:  # writers keep either
            tensors.setdefault(original, kept[0])
            tensors.setdefault(copy, kept[0])
    require_match(tensors, shapes_of(model), saved.path, f"the {config.model_type} model of {name}")

    for copy, original in ties.items():
        if not torch.equal(tensors[copy], tensors[original]):
            raise InputError(
                f"{saved.path}: {copy} differs from {original}, but {name} ties them. "
                "Set tie_word_embeddings to false there."
            )
    return config, tensors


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
