"""A finished model and its tokenizer, whole, on one device."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from samestep.checkpoint.export import stock_model
from samestep.checkpoint.reading import checkpoint_folders
from samestep.checkpoint.run_folder import RunFolder
from samestep.data.tokenizers import Tokenizer, load_tokenizer, trusting_tokenizers
from samestep.errors import InputError, first_line
from samestep.files import PathLike, user_path
from samestep.model.anatomy import stored_tensors
from samestep.model.behaviour import fuse_gelu
from samestep.model.meta import build_meta, materialize
from samestep.model.pretrained import Pretrained, whole_model
from samestep.model.scorer import LocalScorer
from samestep.parallel.launch import DTYPES, has_native_bf16

Precision = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel
    tokenizer: Tokenizer
    scorer: LocalScorer

    @property
    def stop_ids(self) -> list[int]:
        ends = self.model.generation_config.eos_token_id
        return ends if isinstance(ends, list) else [ends]


def load(
    name: PathLike,
    *,
    tokenizer: str | None,
    device: str,
    precision: Precision,
    trust_remote_code: bool = False,
) -> LoadedModel:
    """Load a Hub id, a model folder or a run's newest weights."""
    place = _device(device)
    dtype = _dtype(precision, place)
    name = os.fspath(name)

    with (
        stock_model(name, trust_remote_code=trust_remote_code) as stock,
        trusting_tokenizers(trust_remote_code),
    ):
        model = _weights(name, str(stock), dtype, trust_remote_code)
        found = load_tokenizer(tokenizer or str(stock))

    if not found.fits(rows := model.get_input_embeddings().num_embeddings):
        raise InputError(
            f"{name}: the model knows {rows:,} tokens, but tokenizer {found.name} has {found.vocab_size:,}. "
            "Name the one it was trained with, by --tokenizer."
        )
    fuse_gelu(model)
    model.to(place).eval()

    scorer = LocalScorer(model, dtype)
    run = RunFolder(user_path(name))
    if run.record_file.is_file() and not run.recipe().model.pretrained:
        scorer.context = _trained_context(run)
    return LoadedModel(model, found, scorer)


def _trained_context(run: RunFolder) -> int:
    """As during the run: the longest row of the phases that have begun. Later positions never trained."""
    recipe = run.recipe()
    if run.record().get("status") == "finished":
        return recipe.longest_seq_len
    step = max(checkpoint_folders(run.checkpoints), default=0)
    return max([recipe.data.seq_len, *(p.data.seq_len or 0 for p in recipe.phases if p.start < step)])


def _weights(name: str, stock: str, dtype: torch.dtype, trusted: bool) -> PreTrainedModel:
    if Path(stock).is_file():
        raise InputError(
            f"{name}: is a file. Name a model's or a run's folder. `samestep import` converts a checkpoint."
        )
    try:
        files = Pretrained(stock, None, trust_remote_code=trusted, subject=f"{name}:")
        if _has_config(stock) and files.is_custom:
            return _custom_model(files, dtype)
        return whole_model(stock, name, dtype=dtype)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        fault = "cannot be loaded as a causal language model"
        if not Path(stock).exists():
            fault = "is no folder, and no causal language model of that name could be had from the Hub"
        raise InputError(f"{name}: {fault}: {first_line(error)}") from None


def _has_config(stock: str) -> bool:
    """An adapter's folder has none, and Transformers finds its base."""
    return "model_type" in PreTrainedConfig.get_config_dict(stock)[0]


def _custom_model(files: Pretrained, dtype: torch.dtype) -> PreTrainedModel:
    """Built as for training: `from_pretrained` loses the buffers that only a constructor fills."""
    config = files.config()
    model = build_meta(config, files.code)
    readers = files.readers(model)
    for name, tensor in stored_tensors(model).items():
        value = readers[name]()
        if isinstance(tensor, torch.nn.Parameter):
            materialize(tensor, value.to(dtype if value.ndim >= 2 else torch.float32))
        else:
            tensor.copy_(value)
    model.generation_config = files.generation_config() or GenerationConfig.from_model_config(config)
    return model


def _device(name: str) -> torch.device:
    best = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return best or torch.device("cpu")

    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device: {name!r} is none of auto, cpu, cuda, cuda:N and mps.") from None
    present = best and device.type == best.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not present:
        raise InputError(f"device: this machine has no {name}. Choose auto or cpu.")
    return device


def _dtype(precision: Precision, device: torch.device) -> torch.dtype:
    if precision not in get_args(Precision):
        raise InputError(f"precision: {precision!r} is none of {', '.join(get_args(Precision))}.")
    if precision == "auto":
        precision = "bf16" if has_native_bf16(device.type) else "fp32"
    return DTYPES[precision]
