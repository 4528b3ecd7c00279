"""From another trainer's checkpoint to a stock model folder."""

import os
from functools import reduce
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from samestep.checkpoint.portable import make_portable
from samestep.checkpoint.tensor_files import follow_umask
from samestep.console import say
from samestep.convert.matching import as_configured, empty_model
from samestep.convert.nanogpt import Gelu, as_gpt2
from samestep.convert.saved import Tensors, read_saved
from samestep.convert.vocabulary import find_tokenizer
from samestep.data.tokenizers import Tokenizer
from samestep.errors import InputError
from samestep.files import PathLike, replacing, require_vacant, user_path


def import_checkpoint(
    checkpoint: PathLike,
    out: PathLike,
    *,
    tokenizer: PathLike | None = None,
    heads: int | None = None,
    gelu: Gelu | None = None,
    config: PathLike | None = None,
) -> Path:
    """Convert a nanoGPT or build-nanogpt checkpoint, or a bare state dict, and return the model's folder.

    A bare GPT needs `heads`, and `gelu` if its biases do not tell which script trained it. A Llama needs
    `config`: its `config.json`, a folder with one, or a Hub id. `tokenizer` is as the recipe key, or a
    character model's `meta.pkl`. No code in any of these files is run.
    """
    folder = user_path(out, "--out")
    require_vacant(folder, "--out")
    if config is not None and (heads is not None or gelu is not None):
        raise InputError("--config already gives the heads and the activation. Leave out --heads and --gelu.")

    saved = read_saved(user_path(checkpoint))
    home = None if config is None else os.path.expanduser(config)  # noqa: PTH111 (a Hub id is no path)
    settings, tensors = as_gpt2(saved, heads, gelu) if home is None else as_configured(saved, home)
    rows = settings.get_text_config().vocab_size
    found = find_tokenizer(saved, rows, None if tokenizer is None else os.fspath(tokenizer), home)
    if found and home is None:
        settings.bos_token_id = settings.eos_token_id = found.separator

    place = folder.resolve()
    place.parent.mkdir(parents=True, exist_ok=True)
    with replacing(place) as draft:
        parameters = _save(settings, tensors, found, draft)
    say(f"Wrote a {settings.model_type} model of {parameters:,} parameters to {folder}.")
    return folder


def _save(config: PreTrainedConfig, tensors: Tensors, tokenizer: Tokenizer | None, folder: Path) -> int:
    # A stock model is loaded in one type, so it gets one that holds every tensor's values.
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors.values()})
    model = empty_model(config)
    model.load_state_dict(_unshared(tensors, dtype), assign=True)
    model.tie_weights()

    if tokenizer:
        # Rows that pad the vocabulary stay, for they are part of the softmax. They must never be sampled.
        padding = range(tokenizer.vocab_size, config.get_text_config().vocab_size)
        model.generation_config.suppress_tokens = list(padding) or None
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save(folder)
    make_portable(folder)
    for weights in folder.glob("*.safetensors"):
        follow_umask(weights)
    return model.num_parameters()


def _unshared(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """Safetensors refuses tensors that share memory, as tied ones and slices of a flat buffer do."""
    seen = set()
    own = {}
    for name, tensor in tensors.items():
        memory = tensor.untyped_storage().data_ptr()
        own[name] = tensor.to(dtype, copy=memory in seen).contiguous()
        seen.add(memory)
    return own
