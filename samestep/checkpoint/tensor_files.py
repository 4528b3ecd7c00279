"""Safetensors files: written a tensor at a time with their checksums, and cast to a shorter type."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import torch
import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from samestep.errors import InputError
from samestep.files import replacing, write_json
from samestep.model.remote_code import causal_class
from samestep.model.torch_internals import is_view
from samestep.model.transformers_internals import kept_in_fp32

_DTYPES = {
    torch.float32: "F32",
    torch.float64: "F64",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_PIECE = 1 << 22  # numbers moved at once, which is all that writing adds to memory

ModelType = str | type[PreTrainedModel]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Checksum(TypedDict):
    bytes: int
    xxh3: str


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> Checksum:
    """The library's own writer would first copy every tensor to the host. Refuses infinities and NaNs."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # keeps each one aligned
    header, end = {}, 0
    for key, tensor in ordered:
        span = [end, end := end + tensor.numel() * tensor.element_size()]
        header[key] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    digest = xxhash.xxh3_128(opening := len(text).to_bytes(8, "little") + text)
    with path.open("wb") as file:
        file.write(opening)
        for key, tensor in ordered:
            for piece in tensor.reshape(-1).split(_PIECE):
                if not piece.isfinite().all():
                    raise FloatingPointError(f"{key} holds an infinity or a NaN, so it is not saved")
                data = piece.cpu().view(torch.uint8).numpy().tobytes()
                digest.update(data)
                file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(opening) + end, "xxh3": digest.hexdigest()}


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """A stock model's weight file."""
    # Tensors split from one may share its memory, which the format forbids.
    apart = {k: t.contiguous().clone() if is_view(t) else t.contiguous() for k, t in tensors.items()}
    with replacing(path) as draft:
        save_file(apart, draft, metadata={"format": "pt"})
        follow_umask(draft)


def follow_umask(path: Path) -> None:
    """Give a file the mode of a new one beside it. The safetensors library writes for the owner alone."""
    probe = path.with_name(f"{path.name}.mode")
    probe.touch()
    usual = probe.stat().st_mode
    probe.unlink()
    if path.stat().st_mode != usual:  # mounted buckets have one mode, and refuse to set it
        path.chmod(usual)


def checksum_of(path: Path) -> Checksum:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while data := file.read(_PIECE):
            digest.update(data)
        return {"bytes": file.tell(), "xxh3": digest.hexdigest()}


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
