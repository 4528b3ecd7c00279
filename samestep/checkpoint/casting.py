"""A stock model's weights, cast to a shorter type."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from samestep.checkpoint.tensor_files import save_tensors
from samestep.errors import InputError
from samestep.files import write_json
from samestep.model.remote_code import causal_class
from samestep.model.transformers_internals import kept_in_fp32

ModelType = str | type[PreTrainedModel]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def require_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"--dtype: {dtype!r} is none of {', '.join(DTYPES)}.")


def cast_model(model: Path, out: Path, dtype: str, *, kind: type[PreTrainedModel] | None = None) -> None:
    """Write the model at `out`, which may be its own folder, a file at a time. An adapter stays in fp32.

    `kind` is the model's class, where Transformers does not know it.
    """
    weights = sorted(model.glob("model*.safetensors"))
    if out != model:
        shutil.copytree(
            model,
            out,
            ignore=shutil.ignore_patterns("model*.safetensors"),
            copy_function=shutil.copyfile,
        )

    config = json.loads((model / "config.json").read_bytes())
    size = 0
    for file in weights:
        tensors = {
            name: _cast(name, t, kind or config["model_type"], dtype) for name, t in load_file(file).items()
        }
        save_tensors(tensors, out / file.name)
        size += sum(tensor.nbytes for tensor in tensors.values())

    write_json(out / "config.json", _with_dtype(config, str(DTYPES[dtype]).removeprefix("torch.")))
    if (index := out / "model.safetensors.index.json").is_file():
        write_json(index, json.loads(index.read_bytes()) | {"metadata": {"total_size": size}})


def stored_dtype(name: str, tensor: Tensor, model_type: ModelType, dtype: str) -> torch.dtype:
    """As Transformers loads it in that type: a few tensors, such as a router's bias, stay in fp32."""
    kind = causal_class(model_type) if isinstance(model_type, str) else model_type
    exact = kept_in_fp32(kind, DTYPES[dtype]) if kind else []
    stays = not tensor.is_floating_point() or any(re.search(part.replace("*", ".*"), name) for part in exact)
    return tensor.dtype if stays else DTYPES[dtype]


def _cast(name: str, tensor: Tensor, model_type: ModelType, dtype: str) -> Tensor:
    cast = tensor.to(stored_dtype(name, tensor, model_type, dtype))
    if (cast.isinf() & tensor.isfinite()).any():
        raise InputError(f"{name} holds numbers too large for {dtype}. Choose bf16 or fp32.")
    return cast


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The configs of a model's parts may name a type too."""
    parts = {k: _with_dtype(v, dtype) for k, v in config.items() if isinstance(v, dict) and v.get("dtype")}
    return config | parts | {"dtype": dtype}
