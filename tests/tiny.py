"""Tiny models, data and recipes that tests share."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from samestep import load_recipe
from samestep.data.tokenizers import load_tokenizer

# Odd sizes on purpose, so that shards are uneven.
_DECODER = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 3, "num_attention_heads": 3}
CONFIGS = {
    "gpt2": {"n_layer": 3, "n_head": 3, "n_embd": 24, "n_inner": 37, "n_positions": 96},
    "llama": _DECODER | {"num_key_value_heads": 1, "max_position_embeddings": 96},
    "gpt_neox": _DECODER | {"max_position_embeddings": 96},
}
EXPERTS = CONFIGS["llama"] | {
    "num_hidden_layers": 1,
    "intermediate_size": 40,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.0,  # that loss depends on how the rows are cut into micro-batches
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role + m.content + eos_token }}{% endfor %}"
    "{{ 'assistant' * add_generation_prompt }}"
)
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "sleeps", "well"]


def write_text(path, words=2000, seed=0):
    path.write_text(" ".join(random.Random(seed).choices(WORDS, k=words)))
    return path


def write_chat(path, count=80):
    """Replies of 1 to 40 tokens."""
    draw = random.Random(0)
    replies = [
        " ".join(draw.choices(WORDS, k=12))[: draw.choice([1, 2, 7, 40])].strip() for _ in range(count)
    ]
    records = [{"instruction": f"q{number}", "output": reply} for number, reply in enumerate(replies)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_pairs(path, count=40):
    draw = random.Random(0)

    def turn(role, text):
        return [{"role": role, "content": text}]

    def reply():
        return turn("assistant", " ".join(draw.choices(WORDS, k=draw.randint(1, 3))))

    records = [
        {
            "prompt": turn("user", f"q{n}"),
            "chosen": reply(),
            "rejected": turn("assistant", "no" * (1 + n % 5)),
        }
        for n in range(count)
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def save_base(folder, arch="llama", seed=0, template=None, **config):
    """A stock model with the tokenizer `bytes`, and weights large enough for its logits to differ."""
    torch.manual_seed(seed)
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0) if arch == "gpt2" else {}
    keys = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "initializer_range": 0.2, **dropout}
    config = AutoConfig.for_model(arch, **CONFIGS.get(arch, {}) | keys | config)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)

    tokenizer = load_tokenizer("bytes").hf()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def tiny_recipe(run_dir, data, arch="gpt2", **overrides):
    """Seven rows a step, with accumulation, active clipping and weight decay. `a__b=1` sets `a.b`."""
    chat, pairs = Path(data).suffix == ".jsonl", Path(data).name == "pairs.jsonl"
    seq_len = 96 if chat else 16
    recipe = {
        "run_dir": str(run_dir),
        "tokenizer": "bytes",
        "model": {"arch": arch, "config": dict(CONFIGS.get(arch, _DECODER))},
        "data": {
            "kind": "preference" if pairs else "chat" if chat else "text",
            "train": str(data),
            "seq_len": seq_len,
            "val_fraction": 0.1,
        },
        "train": {"steps": 4, "batch_tokens": 7 * seq_len, "micro_batch_size": 2, "device": "cpu"},
        "optim": {"lr": 3e-3, "clip": 0.05, "eps": 1e-6, "weight_decay": 0.3},
        "objective": {"name": "dpo" if pairs else "lm"},
        "schedule": {"min_lr_ratio": 0.1},
        "eval": {"tokens": 5 * seq_len},
    }
    if overrides.get("model__pretrained"):
        recipe["model"] = {}
    changes = {key.replace("__", "."): value for key, value in overrides.items()}
    return load_recipe(recipe, changes)


def metrics_of(run_dir):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def record_of(run_dir):
    return json.loads(Path(run_dir, "run.json").read_text())


def curve(run_dir, key):
    return [line[key] for line in metrics_of(run_dir) if key in line]


def weights_of(run_dir):
    return load_file(Path(run_dir, "model", "model.safetensors"))


def assert_same_run(found, expected, tolerance=1e-4):
    """With a tolerance of 0, the same to the bit."""
    for key in ("step", "tokens", "lr"):
        assert curve(found, key) == curve(expected, key), key
    for key in ("loss", "grad_norm", "val_loss"):
        assert curve(found, key) == pytest.approx(curve(expected, key), rel=tolerance, abs=0), key
    torch.testing.assert_close(weights_of(found), weights_of(expected), rtol=0, atol=tolerance)
