"""Reading a checkpoint's tensors and settings without running any code that it names."""

import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from samestep.errors import InputError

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
