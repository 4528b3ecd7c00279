"""The memory that `samestep plan` estimates, beside a run's measured peak."""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import capped_head
from benchmarks.harness import GIB, Row, python, samestep, write_tokens

_WIDE = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8, "num_attention_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "GPT-2 124M, 1 x 1,024": {
        "model": {"arch": "gpt2"},
        "data": {"seq_len": 1024},
        "train": {"batch_tokens": 2048},
    },
    "Llama of width 512, 8 x 256": {
        "model": {"arch": "llama", "config": _WIDE},
        "data": {"seq_len": 256},
        "train": {"batch_tokens": 4096, "micro_batch_size": 8},
    },
    "GPT-NeoX of width 512, biases, recomputed, 8 x 256": {
        "model": {"arch": "gpt_neox", "config": _WIDE},
        "data": {"seq_len": 256},
        "tuning": {"method": "bias"},
        "train": {"batch_tokens": 2048, "micro_batch_size": 8, "activation_checkpointing": True},
    },
    "Gemma 2 of width 256, its own vocabulary, 8 x 128": {
        "model": {"arch": "gemma2", "config": capped_head.CONFIG},
        "data": {"seq_len": 128},
        "train": {"batch_tokens": 2048, "micro_batch_size": 8},
    },
}
# Two processes share this one, which is mostly weights and their state.
_DEEP = {
    "model": {"arch": "llama", "config": _WIDE | {"num_hidden_layers": 24}},
    "data": {"seq_len": 128},
    "train": {"batch_tokens": 512},
}
LAYOUTS: dict[str, tuple[str, dict[str, Any]]] = {
    "DDP": ("cpu_ddp", _DEEP),
    "ZeRO-2": ("cpu_zero2", _DEEP),
    "ZeRO-3": ("cpu_zero3", _DEEP),
    "FSDP": ("cpu_fsdp", _DEEP),
    "a pipeline": ("cpu_ddp", _DEEP | {"parallel": {"pipeline_stages": 2}}),
}
# Weights are most of these, so what shrinks them or their state shows.
_BROAD = _WIDE | {"hidden_size": 1024, "intermediate_size": 4096}
_BRIEF = {
    "tokenizer": "bytes",
    "data": {"seq_len": 64},
    "train": {"batch_tokens": 128, "micro_batch_size": 1},
}
SMALL_GPU: dict[str, dict[str, Any]] = {
    "8-bit AdamW": {"optim": {"name": "adamw_8bit"}},
    **{f"LoRA on {kind}": {"tuning": {"method": "lora", "quantize": kind}} for kind in ("int8", "nf4")},
}


def measure() -> list[Row]:
    return [_compare(name, recipe) for name, recipe in SHAPES.items()]


def measure_small() -> list[Row]:
    """The quantized rows need the `quantize` extra."""
    recipe = _BRIEF | {"model": {"arch": "llama", "config": _BROAD}}
    return [
        _compare(f"Llama of width 1,024, {name}", recipe | keys, target="15%")
        for name, keys in SMALL_GPU.items()
        if "tuning" not in keys or find_spec("bitsandbytes")
    ]


def measure_layouts() -> list[Row]:
    """ZeRO's rows need the `deepspeed` extra."""
    return [
        _compare(f"Llama of 24 layers, {name} on two processes", recipe, layout)
        for name, (layout, recipe) in LAYOUTS.items()
        if "zero" not in layout or find_spec("deepspeed")
    ]


def _compare(name: str, recipe: dict[str, Any], layout: str | None = None, target: str = "20%") -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        run_dir, data = Path(scratch, "run"), write_tokens(Path(scratch, "data"), 100_000, 256)
        keys = {"data.train": data, "train.steps": 2, "eval.tokens": 0}
        peak = samestep(recipe, run_dir, keys, layout).facts["peak_memory_gib"]

        words = [f"{key}={value}" for key, value in keys.items()]
        words += ["--layout", layout] if layout else ["--gpus", "0"]
        output, _ = python("-m", "samestep", "plan", run_dir.with_suffix(".yaml"), *words, "--json")

    planned = json.loads(output.splitlines()[-1])["memory"]["total"] / GIB
    error = f"{planned / peak - 1:+.0%}"
    return Row(f"Plan: {name}", f"measured: {peak:.2f} GiB", f"{planned:.2f} GiB", error, target)
