"""From another trainer's checkpoint to a stock model folder, with the tokenizer that it lacks."""

import os
from functools import reduce
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from samestep.checkpoint.stock import make_portable
from samestep.checkpoint.tensor_files import follow_umask
from samestep.console import say, warn
from samestep.convert.nanogpt import Gelu, as_gpt2
from samestep.convert.saved import Saved, Tensors, as_configured, empty_model, read_saved
from samestep.data.shards.folder import META, read_alphabet
from samestep.data.tokenizers import Tokenizer, chars_tokenizer, load_tokenizer
from samestep.errors import InputError
from samestep.files import PathLike, replacing, require_vacant, user_path

GPT2_TOKENS = 50_257
MAX_PADDING = 1024
PADDED_TO = 8  # a padded vocabulary is a multiple of this at least, as 50,304 is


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


def find_tokenizer(saved: Saved, rows: int, given: str | None, config: str | None) -> Tokenizer | None:
    """The one given, else the one a user would expect. None, with a warning, rather than a wild guess."""
    if given is not None:
        tokenizer: Tokenizer | None = _given(given)
    else:
        tokenizer = _beside_config(config) if config else _characters(saved, rows) or _gpt2(rows)
    if tokenizer is None:
        warn(
            f"found no tokenizer for {rows:,} tokens, so the folder has none and cannot read text. "
            "Import again with --tokenizer; for a character model, that is nanoGPT's data/NAME/meta.pkl."
        )
        return None

    sizes = f"{saved.path} knows {rows:,} tokens, but {given or tokenizer.name} has {tokenizer.vocab_size:,}"
    if tokenizer.vocab_size > rows:
        raise InputError(f"--tokenizer: {sizes}. Name the one that the model was trained with.")
    padding = rows - tokenizer.vocab_size
    if padding >= MAX_PADDING or (padding and rows % PADDED_TO):
        warn(f"{sizes}. The rest count as padding; check that the model was trained with this tokenizer.")
    return tokenizer


def _given(name: str) -> Tokenizer:
    if name == "chars":
        raise InputError(f"--tokenizer: chars does not say which characters. Name the corpus's {META}.")
    path = user_path(name)
    if (path / META).is_file():
        path /= META
    if path.suffix != ".pkl":
        return load_tokenizer(name)

    if not path.is_file():
        raise InputError(f"--tokenizer: there is no file {path}. nanoGPT keeps it in data/NAME/.")
    if (alphabet := read_alphabet(path)) is None:
        raise InputError(f"--tokenizer: {path} lists no characters under itos. Name the tokenizer instead.")
    return chars_tokenizer(alphabet)


def _characters(saved: Saved, rows: int) -> Tokenizer | None:
    """nanoGPT writes out/ckpt.pt, and reads data/DATASET/meta.pkl, from its own folder."""
    folder = saved.path.absolute().parent
    places = [folder]
    if isinstance(dataset := saved.settings.get("dataset"), str):
        places += [root / "data" / dataset for root in (folder, *folder.parents[:2], Path())]

    for meta in (place / META for place in places):
        if meta.is_file() and (alphabet := read_alphabet(meta)):
            if len(alphabet) != rows:
                raise InputError(
                    f"{meta} lists {len(alphabet):,} characters, but {saved.path} knows {rows:,} tokens. "
                    f"Give the {META} or tokenizer that it was trained with, by --tokenizer."
                )
            say(f"Taking the characters from {meta}.")
            return chars_tokenizer(alphabet)
    return None


def _gpt2(rows: int) -> Tokenizer | None:
    return _if_loadable("gpt2") if 0 <= rows - GPT2_TOKENS < MAX_PADDING else None


def _beside_config(config: str) -> Tokenizer | None:
    path = Path(config)
    if not path.exists():
        return _if_loadable(config)  # a Hub id
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    if any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
        return _if_loadable(str(folder))
    model = folder / "tokenizer.model"
    return _if_loadable(str(model)) if model.is_file() else None


def _if_loadable(name: str) -> Tokenizer | None:
    try:
        tokenizer = load_tokenizer(name)
    except InputError as error:  # the weights can be converted offline too
        warn(str(error))
        return None
    say(f"Taking the tokenizer of {name}.")
    return tokenizer
