"""From a recipe's `model` section to a checked Transformers config."""

import copy
import inspect
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

from samestep.config import Recipe
from samestep.data.corpus import open_corpus
from samestep.data.tokenizers import Tokenizer, trusting_tokenizers
from samestep.errors import InputError, suggestion
from samestep.model.anatomy import context_of, count_parameters
from samestep.model.meta import build_meta
from samestep.model.pretrained import Pretrained
from samestep.model.remote_code import RemoteCode, causal_class, unknown
from samestep.model.transformers_internals import CAUSAL_TYPES, is_native, is_remote

_TOKENS_AT_ONCE = 1 << 20
_DROPOUT_KEY = re.compile("dropout|pdrop|layerdrop")
# Keys that published configs still use, and their place in `rope_parameters`.
_ROTARY_KEYS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}


def require_known_keys(recipe: Recipe, pretrained: Pretrained | None) -> None:
    """The checks that need no tokenizer."""
    _checked_keys(recipe.model.config, _base_config(recipe, pretrained))


def model_config(
    recipe: Recipe, tokenizer: Tokenizer, pretrained: Pretrained | None, added_tokens: Sequence[int] = ()
) -> PreTrainedConfig:
    base = _base_config(recipe, pretrained)
    defaults = base.to_dict() if pretrained else _scratch_defaults(base, tokenizer, recipe.longest_seq_len)

    given = _checked_keys(recipe.model.config, base)
    keys = defaults | _for_fewer_layers(defaults, given, base) | given
    try:
        config = type(base).from_dict(keys)
    except Exception as error:  # a config's validation raises kinds of its own
        raise InputError(f"model.config: {' '.join(str(error).split())}") from None

    if "head_dim" in given and "head_dim" not in _fields(base):
        _require_head_dim(config, pretrained.code if pretrained else None)
    config.dtype, text = torch.float32, config.get_text_config()
    if pretrained and added_tokens:
        text.vocab_size = max(text.vocab_size, max(added_tokens) + 1)
        if max(added_tokens) >= (getattr(text, "vocab_size_per_layer_input", None) or text.vocab_size):
            raise InputError(
                f"model.add_tokens: this {config.model_type} has a second table of tokens, which cannot "
                "grow. Use tokens that it keeps in reserve."
            )
    with trusting_tokenizers(bool(pretrained and pretrained.trust_remote_code)):
        _require_vocabulary(recipe, tokenizer, text.vocab_size)
    _require_context(config, recipe.longest_seq_len)
    return config


def without_dropout(config: PreTrainedConfig) -> dict[str, float]:
    """The keys that turn every dropout of this architecture off."""
    settings = config.to_dict().items()
    return {key: 0.0 for key, value in settings if _DROPOUT_KEY.search(key) and isinstance(value, float)}


def _base_config(recipe: Recipe, pretrained: Pretrained | None) -> PreTrainedConfig:
    if pretrained:
        return pretrained.config()

    arch = recipe.model.arch
    if (kind := causal_class(arch)) is None:
        hint = suggestion(arch, CAUSAL_TYPES)
        raise InputError(f"model.arch: {arch} is {unknown(arch)}{hint}")
    if is_remote(kind):
        raise InputError(
            f"model.arch: {arch} is the code of a model that was loaded earlier. Name that model as "
            "model.pretrained, with --trust-remote-code."
        )
    try:
        return CONFIG_MAPPING[arch]()
    except TypeError as error:
        raise InputError(f"model.arch: the config of {arch} needs a default for each key: {error}.") from None


def _scratch_defaults(base: PreTrainedConfig, tokenizer: Tokenizer, seq_len: int) -> dict[str, Any]:
    stock = tokenizer.hf()
    defaults: dict[str, Any] = {
        "vocab_size": tokenizer.vocab_size,
        "bos_token_id": stock.bos_token_id,
        "eos_token_id": stock.eos_token_id,
        "pad_token_id": None,  # the embedding of a padding id never trains, and it is often the end token too
        **without_dropout(base),
    }
    if (context_of(base) or seq_len) < seq_len:
        defaults[base.attribute_map.get("max_position_embeddings", "max_position_embeddings")] = seq_len
    return defaults


def _fields(base: PreTrainedConfig) -> set[str]:
    # A model's own code often reads keys that only its config.json lists.
    listed = type(base)().to_dict() if is_native(type(base)) else base.to_dict()
    return {*listed, *inspect.signature(type(base)).parameters} - {"kwargs", "auto_map"}


def _checked_keys(given: dict[str, Any], base: PreTrainedConfig) -> dict[str, Any]:
    """Transformers accepts any key and ignores the unknown ones."""
    fields, rotary = _fields(base), getattr(base, "rope_parameters", None) or {}
    rotary_keys = {key for key, name in _ROTARY_KEYS.items() if name in rotary}
    rotary_keys |= {"rope_scaling", "rope_parameters"} if rotary else set()

    keys: dict[str, Any] = {}
    for key, value in given.items():
        if key in rotary_keys:
            keys["rope_parameters"] = _rotary_parameters(given, rotary)
        elif key in fields or key in base.attribute_map or key == "head_dim" or _is_consumed(key, base):
            name = base.attribute_map.get(key, key)
            wants_float = isinstance(vars(base).get(name), float) and type(value) is int
            keys[name] = float(value) if wants_float else value
        else:
            hint = suggestion(key, [*fields, *base.attribute_map])
            raise InputError(f"model.config.{key}: {base.model_type} has no such key.{hint}")
    return keys


def _is_consumed(key: str, base: PreTrainedConfig) -> bool:
    """Whether a new config makes other keys out of it, as of Gemma 4's `global_head_dim`."""
    if base.name_or_path or not is_native(type(base)):
        return False
    return f'kwargs.pop("{key}"' in inspect.getsource(type(base))


def _rotary_parameters(given: dict[str, Any], rotary: dict[str, Any]) -> dict[str, Any]:
    """A new scaling replaces the old one. The base stays, where Transformers would take its default."""
    named = [key for key in ("rope_parameters", "rope_scaling") if key in given]
    if len(named) > 1:
        raise InputError("model.config.rope_scaling: is the older name of rope_parameters. Give only one.")

    for key in named:
        scaling = given[key] or {}
        if not isinstance(scaling, dict):
            raise InputError(
                f"model.config.{key}: should be a mapping, such as {{rope_type: linear, factor: 2}}."
            )
        if "rope_theta" in rotary:
            rotary = _rescaled(rotary, scaling)
        elif key == "rope_parameters":
            rotary = scaling
        elif "full_attention" in rotary:  # as in published configs, it leaves the sliding layers alone
            rotary = rotary | {"full_attention": _rescaled(rotary["full_attention"], scaling)}
        else:
            raise InputError(f"model.config.{key}: this model has several rotations. Set rope_parameters.")
    return rotary | {name: given[key] for key, name in _ROTARY_KEYS.items() if key in given}


def _rescaled(rotary: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "default" and "factor" in scaling:
        raise InputError("model.config: a rotary factor needs a rope_type, such as linear or yarn.")
    kept = {key: value for key, value in rotary.items() if key in _ROTARY_KEYS.values() or "mrope" in key}
    return kept | scaling | {"rope_type": kind}


def _require_head_dim(config: PreTrainedConfig, code: RemoteCode | None) -> None:
    """Many models read it though their config does not declare it. The others would ignore it."""
    if type(config.head_dim) is not int or config.head_dim < 1:
        raise InputError(
            f"model.config.head_dim: should be a positive whole number, not {config.head_dim!r}."
        )
    other = copy.deepcopy(config)
    other.head_dim *= 2
    if count_parameters(build_meta(other, code)) == count_parameters(build_meta(config, code)):
        raise InputError(f"model.config.head_dim: {config.model_type} has no such key.")


def _for_fewer_layers(
    defaults: dict[str, Any], given: dict[str, Any], base: PreTrainedConfig
) -> dict[str, Any]:
    """A saved config may list each layer's type, and Transformers refuses a list of another length."""
    layers = given.get(base.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    if not isinstance(layers, int):
        return {}
    lists = {key: value for key, value in defaults.items() if key.endswith("layer_types") and value}
    return {key: types[:layers] for key, types in lists.items()}


def _require_vocabulary(recipe: Recipe, tokenizer: Tokenizer, vocabulary: int) -> None:
    if tokenizer.vocab_size <= vocabulary:
        return
    if not (recipe.model.pretrained and tokenizer.fits(vocabulary)):
        raise InputError(
            f"tokenizer: {tokenizer.name} has {tokenizer.vocab_size:,} tokens, but the model's vocab_size is "
            f"{vocabulary:,}. Use the model's own tokenizer or, from scratch, leave vocab_size unset."
        )

    # A token that was added without a row of its own, as Gemma 3's for images, does no harm if it is unused.
    corpus, count = open_corpus(recipe), max(_TOKENS_AT_ONCE // recipe.data.seq_len, 1)
    for source in [*corpus.train.sources, *corpus.val]:
        for start in range(0, len(source), count):
            rows = source.read(np.arange(start, min(start + count, len(source))))
            if (highest := int(max(rows.input_ids.max(), rows.targets.max()))) >= vocabulary:
                raise InputError(
                    f"tokenizer: the rows of {source.name} hold {tokenizer.decode([highest])!r}, whose id "
                    f"{highest} is beyond the model's vocab_size of {vocabulary:,}. Take it out of the data "
                    "or the chat template, or resize the model's embeddings."
                )


def _require_context(config: PreTrainedConfig, seq_len: int) -> None:
    if (context := context_of(config)) and context < seq_len:
        key = config.attribute_map.get("max_position_embeddings", "max_position_embeddings")
        raise InputError(
            f"data.seq_len: {seq_len} is longer than the model's context of {context}. Shorten it or, from "
            f"scratch, raise model.config.{key}."
        )
