"""The GPT of nanoGPT and build-nanogpt, as a `GPT2LMHeadModel`."""

import re
from typing import Literal

import torch
from transformers import GPT2Config

from samestep.console import say
from samestep.convert.saved import Saved, Tensors, empty_model, require_match, shapes_of
from samestep.errors import InputError

Gelu = Literal["exact", "tanh"]

_ACTIVATIONS = {"exact": "gelu", "tanh": "gelu_new"}
_EMBEDDING, _POSITIONS, _HEAD = "transformer.wte.weight", "transformer.wpe.weight", "lm_head.weight"
# nanoGPT's Linear holds these as [out, in], and Transformers' Conv1D as [in, out].
_MATRICES = ("attn.c_attn.weight", "attn.c_proj.weight", "mlp.c_fc.weight", "mlp.c_proj.weight")
_LAYER = re.compile(r"transformer\.h\.(\d{1,4})\.")
_BACKBONE = ("wte.", "wpe.", "h.", "ln_f.")


def as_gpt2(saved: Saved, heads: int | None, gelu: Gelu | None) -> tuple[GPT2Config, Tensors]:
    tensors = _with_all_names(saved)
    biased = saved.settings.get("bias", any(name.endswith(".bias") for name in tensors))
    config = _config(saved, tensors, _heads(saved, heads), gelu or _usual_gelu(saved, biased))
    shapes = shapes_of(empty_model(config))

    # A state dict saved from Transformers has the same names, and needs no turning.
    attention = "transformer.h.0.attn.c_attn.weight"
    stock = not saved.by_nanogpt and attention in tensors and tensors[attention].shape == shapes[attention]
    turned = set() if stock else {name for name in shapes if name.endswith(_MATRICES)}
    absent = set() if biased else {name for name in shapes if name.endswith(".bias")}

    expected = {name: s[::-1] if name in turned else s for name, s in shapes.items() if name not in absent}
    require_match(
        tensors, expected, saved.path, f"a GPT of {config.n_layer} layers and width {config.n_embd}"
    )

    tensors |= {name: tensors[name].T.contiguous() for name in turned}
    tensors |= {name: torch.zeros(shapes[name], dtype=tensors[_EMBEDDING].dtype) for name in absent}
    return config, tensors


def _with_all_names(saved: Saved) -> Tensors:
    """Full names, and both names of a tied embedding where the writer kept one."""
    tensors = dict(saved.tensors)
    if not any(name.startswith("transformer.") for name in tensors):
        tensors = {f"transformer.{n}" if n.startswith(_BACKBONE) else n: t for n, t in tensors.items()}
    if not any(map(_LAYER.match, tensors)):
        raise InputError(
            f"{saved.path}: has no tensors like transformer.h.0.attn.c_attn.weight, so it is no GPT-2. "
            "For a Llama, give its config.json with --config."
        )

    if not saved.settings and _HEAD not in tensors and _EMBEDDING in tensors:
        say(f"There is no {_HEAD}, so the head is tied to the embedding.")
        tensors[_HEAD] = tensors[_EMBEDDING]
    elif saved.path.suffix == ".safetensors" and _HEAD in tensors:
        tensors.setdefault(_EMBEDDING, tensors[_HEAD])  # of tied names, `save_model` keeps the first in order

    for name in (_EMBEDDING, _POSITIONS):
        if name not in tensors or tensors[name].ndim != 2:
            raise InputError(f"{saved.path}: lacks the matrix {name}, so it is no GPT-2. Check the file.")
    return tensors


def _heads(saved: Saved, given: int | None) -> int:
    recorded = _count(saved, "n_head")
    if recorded and given is not None and given != recorded:
        raise InputError(f"--heads: {saved.path} records {recorded} heads, not {given}. Leave --heads out.")
    if (heads := recorded or given) is None:
        raise InputError(
            f"{saved.path}: its tensors do not show how many attention heads there are. "
            "Give the training script's n_head with --heads."
        )
    return heads


def _count(saved: Saved, key: str) -> int | None:
    value = saved.settings.get(key)
    if value is not None and not (isinstance(value, int) and 0 < value < 10_000):
        raise InputError(f"{saved.path}: its {key} is {value!r}, not a count. Check the file.")
    return value


def _usual_gelu(saved: Saved, biased: bool) -> Gelu:
    if saved.by_nanogpt:
        return "exact"
    gelu, like = ("tanh", "build-nanogpt") if biased else ("exact", "nanoGPT")
    say(f"Taking the {gelu} GELU, as in {like}. If the training script used the other, say so with --gelu.")
    return "tanh" if biased else "exact"


def _config(saved: Saved, tensors: Tensors, heads: int, gelu: Gelu) -> GPT2Config:
    rows, width = tensors[_EMBEDDING].shape
    if heads < 1 or width % heads:
        raise InputError(f"--heads: {heads} heads do not divide the width of {saved.path}, which is {width}.")
    if gelu not in _ACTIVATIONS:
        raise InputError(f"--gelu: should be exact or tanh, not {gelu!r}.")

    layers = 1 + max(int(found[1]) for name in tensors if (found := _LAYER.match(name)))
    expansion = tensors.get("transformer.h.0.mlp.c_fc.weight")
    inner = 4 * width if expansion is None else expansion.numel() // width
    dropout = float(rate) if isinstance(rate := saved.settings.get("dropout"), int | float) else 0.0

    return GPT2Config(
        vocab_size=rows,
        n_positions=len(tensors[_POSITIONS]),
        n_embd=width,
        n_layer=_count(saved, "n_layer") or layers,
        n_head=heads,
        n_inner=None if inner == 4 * width else inner,
        activation_function=_ACTIVATIONS[gelu],
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        bos_token_id=None,
        eos_token_id=None,
        tie_word_embeddings=_HEAD in tensors and torch.equal(tensors[_HEAD], tensors[_EMBEDDING]),
    )
