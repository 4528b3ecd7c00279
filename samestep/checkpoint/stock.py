"""The files of a stock model other than its weights.

Transformers 4.57 must read them as Transformers 5 does: serving and conversion tools pin it. It ignores the
keys that are newer than itself, and silently takes its defaults for the old ones.
"""

import copy
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, GenerationConfig

from samestep.console import warn
from samestep.data.stream import Corpus
from samestep.files import write_json
from samestep.model.spec import ModelSpec
from samestep.model.transformers_internals import stand_alone

Settings = dict[str, Any]

# Version 4's keys, each with the key of version 5 that has its value.
_OLD_KEYS = {
    "gpt2": {"n_ctx": "n_positions"},  # read by llama.cpp's converter
    "gpt_neox": {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"},
    "gpt_neox_japanese": {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"},
    "qwen3_moe": {"num_experts": "num_local_experts"},
}
# Where each kind of layer has its own rotation: the keys of the base, in full and in sliding attention.
_TWO_BASES = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta", "rope_theta"),
}
# Version 5 carries these along from a base model's config, and does not update them.
_UNREAD_KEYS = {"partial_rotary_factor"}.union(*_OLD_KEYS.values(), *_TWO_BASES.values())
_LAYER_LISTS = {
    "granitemoehybrid": "layer_types",
    "zamba": "layers_block_type",
    "zamba2": "layers_block_type",
}
_OLD_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
_NO_LIMIT = [0.0, {"__float__": "Infinity"}]

# Version 4 reads the size of the images' projection, and whether the head is tied, in the other place.
_SIZED_AT_THE_TOP = ("fuyu",)
_TIED_BY_THE_TEXT = ("fuyu", "gemma3", "got_ocr2")
# Version 4 refuses any key in a part of DBRX's config but those that begin so.
_DBRX_KEYS = {"attn_config": ("attn_pdrop", "clip_qkv", "kv_n_heads"), "ffn_config": ("ffn_", "moe_")}
# No file can mend these: version 4's own code differs.
_OTHERWISE_IN_4 = {
    "apertus": "rounds its activation's parameters to bf16",
    "emu3": "may fail to load it",
    "modernbert-decoder": "rotates every layer by the global base",
    "recurrent_gemma": "attends beyond its window",
    "xlstm": "may fail to run it",
    "zamba2": "gives other logits after the first chunk, without the Mamba kernels",
}

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


def stock_files(spec: ModelSpec, corpus: Corpus) -> dict[str, bytes]:
    """By name. Every checkpoint carries them, so that it can be exported with nothing else at hand."""
    config = copy.deepcopy(spec.config)
    config.architectures = [type(spec.meta_model).__name__]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config.save_pretrained(folder)
        _generation_config(spec, corpus).to_json_file(folder / "generation_config.json")
        corpus.tokenizer.save(folder)
        found = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}
    return files | (spec.code.files if spec.code else {})


def _generation_config(spec: ModelSpec, corpus: Corpus) -> GenerationConfig:
    inherited = spec.pretrained.generation_config() if spec.pretrained else None
    settings = inherited or GenerationConfig.from_model_config(spec.config)
    stand_alone(settings)

    ends = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    ends = [int(token) for token in dict.fromkeys([*corpus.stop_ids, *ends]) if token is not None]
    if ends:
        settings.eos_token_id = ends if len(ends) > 1 else ends[0]
        if settings.pad_token_id is None:
            settings.pad_token_id = ends[0]

    # Rows of the head beyond the tokenizer stand for no text.
    beyond = range(corpus.tokenizer.vocab_size, spec.config.get_text_config().vocab_size)
    suppressed = {*(settings.suppress_tokens or []), *beyond}
    if beyond or suppressed.intersection(corpus.added_ids):
        settings.suppress_tokens = sorted(suppressed.difference(corpus.added_ids)) or None
    return settings


def make_portable(folder: Path, *, has_code: bool = False) -> None:
    """Rewrite the settings of a folder that Transformers 5 saved. A model's own code reads its own keys."""
    if not has_code:
        _rewrite_config(folder)
    if (file := folder / "tokenizer_config.json").is_file():
        definition = json.loads((folder / "tokenizer.json").read_bytes())
        write_json(file, _tokenizer_settings(json.loads(file.read_bytes()), definition))


def published_name(name: str, model_type: str) -> str:
    """Of a tensor. Version 5 reads Gemma 3's vision tower with or without a level that version 4 needs."""
    if model_type != "gemma3":
        return name
    return re.sub(r"^(?:model\.)?vision_tower\.(?:vision_model\.)?", "vision_tower.vision_model.", name)


def _rewrite_config(folder: Path) -> None:
    def as_read() -> Settings:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()

    file = folder / "config.json"
    saved = json.loads(file.read_bytes())
    saved.pop("auto_map", None)  # it names code that is not here, and that did not train
    if (kind := saved["model_type"]) == "bigbird_pegasus":  # only version 4's class would tie its head
        saved["tie_word_embeddings"] = False
    if kind in _TIED_BY_THE_TEXT and "tie_word_embeddings" in saved:
        saved["text_config"]["tie_word_embeddings"] = saved["tie_word_embeddings"]
    if difference := _OTHERWISE_IN_4.get(kind):
        warn(f"load this {kind} with Transformers 5. Version 4.57, which many tools pin, {difference}.")
    write_json(file, saved)
    meant = as_read()

    write_json(file, _with_old_keys(saved))
    # Version 5 lets some old keys overrule its own, and an architecture newer than 4 may misread them.
    try:
        unchanged = _holds(as_read(), meant)
    except Exception:  # a config's validation raises kinds of its own
        unchanged = False
    if not unchanged:
        write_json(file, saved)


def _holds(found: Any, meant: Any) -> bool:
    if not (isinstance(found, dict) and isinstance(meant, dict)):
        return found == meant
    stale = _UNREAD_KEYS if "model_type" in meant else ()
    return all(key in found and _holds(found[key], value) for key, value in meant.items() if key not in stale)


def _with_old_keys(saved: Settings) -> Settings:
    parts = {k: _with_old_keys(v) for k, v in saved.items() if isinstance(v, dict) and "model_type" in v}
    kind = saved["model_type"]
    config = saved | parts | _rotary_keys(kind, saved.get("rope_parameters") or {})
    config |= {old: config[new] for old, new in _OLD_KEYS.get(kind, {}).items() if new in config}

    if kind in _SIZED_AT_THE_TOP:
        config["hidden_size"] = config["text_config"]["hidden_size"]
    if kind == "dbrx":
        for part, known in _DBRX_KEYS.items():
            config[part] = {
                key: value for key, value in saved[part].items() if key.startswith((*known, "dtype"))
            }
        config["attn_config"]["rope_theta"] = config["rope_theta"]
    if config.get(key := _LAYER_LISTS.get(kind, "")):
        config[key] = [_OLD_LAYERS.get(layer, layer) for layer in config[key]]
    if config.get("time_step_limit") == _NO_LIMIT:
        del config["time_step_limit"]  # the default of both versions, which spell infinity differently
    return config


def _rotary_keys(kind: str, rotary: Settings) -> Settings:
    if kind in _TWO_BASES and "full_attention" in rotary:
        full, sliding = rotary["full_attention"], rotary["sliding_attention"]
        full_key, sliding_key = _TWO_BASES[kind]
        return {sliding_key: sliding["rope_theta"], full_key: full["rope_theta"]} | _scaling(kind, full)
    if "rope_theta" not in rotary:
        return {}
    keys = ["rope_theta", "partial_rotary_factor"]
    if rotary.get("rope_type") == "longrope":
        keys.append("original_max_position_embeddings")
    return {key: rotary[key] for key in keys if key in rotary} | _scaling(kind, rotary)


def _scaling(kind: str, rotary: Settings) -> Settings:
    scaling = {
        key: value for key, value in rotary.items() if key not in ("rope_theta", "partial_rotary_factor")
    }
    if scaling.get("rope_type", "default") == "default":
        return {"rope_scaling": {"rope_type": "default"} if kind == "mllama_text_model" else None}
    if kind in (
        "phi3",
        "phi4_multimodal",
    ):  # these allow only the type, so spelt, and the two lists of factors
        scaling["type"] = scaling.pop("rope_type")
        scaling.pop("original_max_position_embeddings", None)
    return {"rope_scaling": scaling}


def _tokenizer_settings(saved: Settings, definition: Settings) -> Settings:
    """Each version's own classes rebuild a tokenizer in their own way. The plain one reads tokenizer.json."""
    own_class = getattr(transformers, saved.get("tokenizer_class", ""), None)
    settings = {key: value for key, value in saved.items() if key != "auto_map"}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if getattr(own_class, "padding_side", None) == "left":
        settings.setdefault("padding_side", "left")

    # Version 4 overwrites the definition's value with this one.
    if "add_prefix_space" in (splitter := definition["pre_tokenizer"] or {}):
        settings["add_prefix_space"] = splitter["add_prefix_space"]

    # There, the extra tokens are those with a role of their own, such as image_token, and a list is an error.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    roles = {
        k: v for k, v in saved.items() if k.endswith("_token") and k not in _ROLES and isinstance(v, str)
    }
    if roles:
        settings["extra_special_tokens"] = roles
    return settings
