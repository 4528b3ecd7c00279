"""The memory that `samestep plan` estimates, beside a run's measured peak."""

import json
import tempfile
from pathlib import Path
from typing import Any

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
}


def measure() -> list[Row]:
    rows = []
    for name, recipe in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            run_dir = Path(scratch, "run")
            keys = {
                "data.train": write_tokens(Path(scratch, "data"), 100_000),
                "train.steps": 2,
                "eval.tokens": 0,
            }
            peak = samestep(recipe, run_dir, keys).facts["peak_memory_gib"]
            words = [f"{key}={value}" for key, value in keys.items()]
            output, _ = python(
                "-m", "samestep", "plan", run_dir.with_suffix(".yaml"), *words, "--gpus", 0, "--json"
            )

        planned = json.loads(output.splitlines()[-1])["memory"]["total"] / GIB
        rows.append(
            Row(
                f"Plan: {name}",
                f"measured: {peak:.2f} GiB",
                f"{planned:.2f} GiB",
                f"{planned / peak - 1:+.0%}",
                "20%",
            )
        )
    return rows
