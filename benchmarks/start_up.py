"""A whole run of one step, beside the imports that any program on this model needs."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row, python, train_words, write_tokens
from benchmarks.scaling import RECIPE

IMPORTS = "import torch, transformers; from transformers import GPT2LMHeadModel"


def measure(repeats: int) -> list[Row]:
    """The run is a new one, to its export and its plot. A first round only warms the caches."""
    seconds: dict[str, list[float]] = {"imports": [], "run": []}
    with tempfile.TemporaryDirectory() as scratch:
        keys = {"data.train": write_tokens(Path(scratch, "data"), 100_000, 256), "train.steps": 1}
        for repeat in range(repeats + 1):
            commands: dict[str, list[object]] = {
                "imports": ["-c", IMPORTS],
                "run": train_words(RECIPE, Path(scratch, f"run-{repeat}"), keys),
            }
            for name, words in commands.items():
                began = time.perf_counter()
                python(*words)
                seconds[name].append(time.perf_counter() - began)

    imports, run = (statistics.median(times[1:]) for times in seconds.values())
    return [
        Row(
            "A whole one-step run, warm",
            f"the imports: {imports:.1f} s",
            f"{run:.1f} s",
            f"{run / imports:.2f}x",
            "1.3x",
        )
    ]
