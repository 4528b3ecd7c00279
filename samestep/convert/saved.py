"""A checkpoint's tensors: read without running any code that it names, and held against a model's.

Transformers would fill a gap at random.
"""

import os
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from samestep.errors import InputError, first_line
from samestep.files import refuse_url

Tensors = dict[str, torch.Tensor]

_WEIGHT_KEYS = ("model", "state_dict", "model_state_dict", "module")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_RECOMPUTED_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")

# What training scripts save beside their weights: settings classes, paths and NumPy numbers.
_BYSTANDERS = re.compile(
    r".*(Config|Args|Arguments|Hyperparameters|Namespace)|pathlib\..*Path"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
)
_USUAL_BYSTANDERS = ["__main__.GPTConfig", "model.GPTConfig"]

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Saved:
    path: Path
    tensors: Tensors
    settings: Mapping[str, Any] = field(default_factory=dict)  # empty for a bare state dict
    by_nanogpt: bool = False


class _Inert:
    """Unpickled in place of a class that a checkpoint names. It keeps the fields and does nothing."""

    fields: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state


def read_saved(path: Path) -> Saved:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a checkpoint file, such as out/ckpt.pt.") from None

    content: Any = _read_safetensors(path) if start[8:] == b"{" else _read_pickle(path)
    if not isinstance(content, Mapping):
        raise InputError(f"{path}: holds a {type(content).__name__}, not a checkpoint or a state dict.")

    key = next((key for key in _WEIGHT_KEYS if isinstance(content.get(key), Mapping)), None)
    if key is None:
        return Saved(path, _tensors(content, path))
    settings = {**_fields(content.get("config")), **_fields(content.get("model_args"))}
    return Saved(path, _tensors(content[key], path), settings, by_nanogpt="model_args" in content)


def _read_safetensors(path: Path) -> Tensors:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path}: a damaged safetensors file ({error}). Copy it again.") from None


def _read_pickle(path: Path) -> Any:
    """PyTorch's restricted unpickler builds tensors and plain values only, and here `_Inert`s."""
    zipped = zipfile.is_zipfile(path)  # before PyTorch 1.6 they were not, and cannot be scanned or mapped
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else _USUAL_BYSTANDERS
        code = sorted(name for name in named if not _BYSTANDERS.fullmatch(name))
        if not code:
            stand_ins = torch.serialization.safe_globals([(_Inert, name) for name in named])
            with stand_ins, warnings.catch_warnings(action="ignore"):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path}: not a PyTorch or safetensors checkpoint, or damaged, or it holds more than tensors and "
            "settings. Copy it again, or save `model.state_dict()` alone with torch.save."
        ) from None
    raise InputError(
        f"{path}: loading it would run {', '.join(code[:3])}, and samestep runs no code from a file. "
        "If you trust it, load it yourself and save `model.state_dict()` alone."
    )


def _fields(settings: Any) -> Mapping[str, Any]:
    fields = settings.fields if isinstance(settings, _Inert) else settings
    return fields if isinstance(fields, Mapping) else {}


def _tensors(state: Mapping[Any, Any], path: Path) -> Tensors:
    """The weights under the model's own names, without what torch.compile and DDP put before them."""
    tensors: Tensors = {}
    for key, value in state.items():
        if not isinstance(key, str) or not isinstance(value, torch.Tensor):
            raise InputError(
                f"{path}: {key} is a {type(value).__name__}, not a tensor. Expected a state dict, alone or "
                f"under one of the keys {', '.join(_WEIGHT_KEYS)}."
            )
        name = _WRAPPERS.sub("", key)
        if name in tensors:
            raise InputError(f"{path}: holds {name} twice, once as {key}. Save one model's state dict.")
        if not name.endswith(_RECOMPUTED_BUFFERS):
            tensors[name] = value.detach()
    return tensors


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
