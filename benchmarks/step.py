"""The steady rate and the peak memory of an AdamW step on GPT-2, in fp32."""

import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, Run, alternate, median, modes, nanogpt, peer, samestep, write_tokens


@dataclass(frozen=True)
class Shape:
    label: str
    layers: int
    heads: int
    width: int
    rows: int
    seq_len: int
    steps: int
    targets: dict[str, str]  # by peer

    @property
    def config(self) -> dict[str, int]:
        return {
            "n_layer": self.layers,
            "n_head": self.heads,
            "n_embd": self.width,
            "n_positions": self.seq_len,
        }

    @property
    def tokens(self) -> int:
        return self.rows * self.seq_len

    @property
    def flops_per_token(self) -> int:
        """Of the matmuls. Causal attention is counted as the half that it needs."""
        weights = 12 * self.layers * self.width**2 + 50257 * self.width
        return 6 * weights + 6 * self.layers * self.width * self.seq_len

    def recipe(self, data: Path) -> dict[str, Any]:
        return {
            "model": {"config": self.config},
            "data": {"train": str(data), "seq_len": self.seq_len},
            "train": {"steps": self.steps, "batch_tokens": self.tokens},
            "eval": {"tokens": 0},
        }


_AT_ONCE = "samestep, all rows at once"
_SMALL_TARGET = "2.3x in 0.4x"
SMALL = Shape(
    "Step: 4 layers, width 128, 16 x 128", 4, 4, 128, 16, 128, 6,
    {"plain loop": "1.8x in 0.5x", "Trainer": _SMALL_TARGET, "nanoGPT": _SMALL_TARGET},
)  # fmt: skip
LARGE = Shape(
    "Step: GPT-2 124M, 2 x 1,024", 12, 12, 768, 2, 1024, 3, {"Trainer": "1.25x in 0.55x", "nanoGPT": "1.25x"}
)


def measure(shape: Shape, checkout: Path | None, repeats: int, compiling: bool) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        data = write_tokens(Path(scratch), 100_000)
        sizes = {"config": shape.config, "rows": shape.rows, "seq_len": shape.seq_len, "steps": shape.steps}
        matmul_rates = []

        def ours(compiled: bool, out: Path) -> Run:
            if shape is LARGE:
                matmul_rates.append(2 * 2048 * 768 * 3072 / peer("matmul").steady_seconds)
            return samestep(shape.recipe(data), out, {"train.compile": compiled})

        def theirs(compiled: bool, out: Path) -> Run:
            assert checkout
            model = {key: value for key, value in shape.config.items() if key != "n_positions"}
            batch = {"batch_size": shape.rows, "block_size": shape.seq_len, "max_iters": shape.steps - 1}
            return nanogpt(checkout, dataset=data, out_dir=out, compile=compiled, **model, **batch)

        contenders = {"samestep": modes(ours, compiling)}
        contenders["Trainer"] = modes(
            lambda compiled, out: peer("trainer", **sizes, compile=compiled, out=out), compiling
        )
        # samestep's own choice is two micro-batches, where the peers take all the rows at once.
        at_once = {"train.compile": False, "train.micro_batch_size": shape.rows}
        contenders[_AT_ONCE] = {"eager": lambda out: samestep(shape.recipe(data), out, at_once)}
        if checkout:
            contenders["nanoGPT"] = modes(theirs, compiling)
        if "plain loop" in shape.targets:
            contenders["plain loop"] = {"eager": lambda _: peer("plain", **sizes)}
        results = alternate(contenders, repeats, lambda run: run.steady_seconds)

    figures = {
        name: (
            shape.tokens / median(runs, lambda run: run.steady_seconds),
            median(runs, lambda run: run.peak_gib),
        )
        for name, (_, runs) in results.items()
    }
    told = {
        name: f"{rate:,.0f} tokens/s, {peak:.2f} GiB ({results[name][0]})"
        for name, (rate, peak) in figures.items()
    }
    rate, peak = figures.pop("samestep")
    rows = [
        Row(
            shape.label,
            f"{name}: {told[name]}",
            told["samestep"],
            f"{rate / theirs_rate:.2f}x in {peak / its_peak:.2f}x",
            shape.targets.get(name, ""),
        )
        for name, (theirs_rate, its_peak) in figures.items()
    ]
    if shape is LARGE:
        most, reached = statistics.median(matmul_rates), rate * shape.flops_per_token
        matmul = f"one matmul: {most / 1e9:.0f} GFLOP/s"
        rows.append(Row(shape.label, matmul, f"{reached / 1e9:.0f} GFLOP/s", f"{reached / most:.0%}", "85%"))
    return rows
