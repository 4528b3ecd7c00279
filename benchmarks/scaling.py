"""Whether memory and the time to the first step grow with the corpus, or with the step resumed from."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row, samestep, write_tokens

RECIPE = {
    "tokenizer": "bytes",
    "model": {"config": {"n_layer": 1, "n_head": 2, "n_embd": 32, "n_positions": 128}},
    "data": {"seq_len": 128},
    "train": {"steps": 10_000, "batch_tokens": 128},
    "eval": {"tokens": 0},
}
TOKENS, STEP = 50_000_000, 200


def measure(repeats: int) -> list[Row]:
    """Each figure is a whole command that takes one step and stops. Each corpus was opened once before."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        small, large = folder / "small", folder / "large"
        write_tokens(small, TOKENS, 256)
        shutil.copytree(small, large)
        with (large / "train.bin").open("ab") as file:
            for _ in range(9):
                with (small / "train.bin").open("rb") as part:
                    shutil.copyfileobj(part, file)

        cases = {"small": (small, 0), "large": (large, 0), "early": (small, STEP), "late": (small, 10 * STEP)}
        for name, (data, step) in cases.items():
            samestep(RECIPE, folder / f"run-{name}", {"data.train": data, "train.stop_at_step": step})

        found: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
        for repeat in range(1, repeats + 1):
            for name, (data, step) in cases.items():
                began = time.perf_counter()
                run = samestep(
                    RECIPE, folder / f"run-{name}", {"data.train": data, "train.stop_at_step": step + repeat}
                )
                found[name].append((time.perf_counter() - began, run.peak_gib))

    def row(work: str, once: str, tenfold: str) -> Row:
        (time_1, peak_1), (time_10, peak_10) = (
            map(statistics.median, zip(*found[name], strict=True)) for name in (once, tenfold)
        )
        ratio = f"{time_10 / time_1:.2f}x the time, {peak_10 / peak_1:.2f}x the memory"
        return Row(
            work,
            f"itself: {time_1:.1f} s, {peak_1:.2f} GiB",
            f"{time_10:.1f} s, {peak_10:.2f} GiB",
            ratio,
            "1.1x",
        )

    return [
        row(f"A corpus of {10 * TOKENS // 10**6}M tokens, for {TOKENS // 10**6}M", "small", "large"),
        row(f"Resuming at step {10 * STEP:,}, for {STEP}", "early", "late"),
    ]
