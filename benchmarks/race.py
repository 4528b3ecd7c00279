"""The time to a loss, compiling included: samestep beside nanoGPT's CPU recipe, on the same tokens."""

import itertools
import pickle
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, Row, Run, alternate, median, modes, nanogpt, python

STEP_TOKENS, FULL_STEPS = 768, 2000
FIRST_SEED = 1  # the settings were chosen on other seeds, and on a slice of the training split

_CPU_COMMAND = {"block_size": 64, "batch_size": 12, "n_layer": 4, "n_head": 4, "n_embd": 128, "beta2": 0.99}


def race(
    corpus: str,
    ours: Callable[[int, Path], Run],
    theirs: Callable[[bool, Path], Run] | None,
    repeats: int,
    target: str,
    compiling: bool,
) -> Row:
    """`ours` takes a fresh seed in each round. `theirs` takes whether to compile."""
    seeds = itertools.count(FIRST_SEED)
    contenders: dict[str, dict[str, Callable[[Path], Run]]] = {
        "samestep": {"eager": lambda out: ours(next(seeds), out)}
    }
    if theirs:
        contenders["nanoGPT"] = modes(theirs, compiling)
    results = alternate(contenders, repeats, _seconds)

    runs = results["samestep"][1]
    work, told = f"{corpus}, {runs[0].facts['tokens']:,} tokens", _outcome(runs)
    if not theirs:
        return Row(work, "nanoGPT: not run", told, "", target)

    variant, peer_runs = results["nanoGPT"]
    peer = f"nanoGPT, on {FULL_STEPS * STEP_TOKENS:,}: {_outcome(peer_runs)} ({variant})"
    ratio = f"{median(peer_runs, _seconds) / median(runs, _seconds):.1f} times sooner"
    reached = statistics.mean(_losses(runs)) <= statistics.mean(_losses(peer_runs))
    return Row(work, peer, told, ratio if reached else "its loss was not reached", target)


def write_splits(folder: Path, train: np.ndarray, val: np.ndarray, vocabulary: int) -> Path:
    """As nanoGPT's data scripts do."""
    folder.mkdir(parents=True, exist_ok=True)
    train.astype(np.uint16).tofile(folder / "train.bin")
    val.astype(np.uint16).tofile(folder / "val.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": vocabulary}))
    return folder


def cpu_recipe(
    checkout: Path, splits: Path, compiled: bool, out: Path, *, rate: float, steps: int = FULL_STEPS
) -> Run:
    """nanoGPT's run, and its loss over the whole of val.bin."""
    warmup = max(steps // 20, 20)
    schedule = {"max_iters": steps, "lr_decay_iters": steps, "eval_interval": steps, "warmup_iters": warmup}
    settings = _CPU_COMMAND | schedule | {"learning_rate": rate, "min_lr": rate / 10}
    run = nanogpt(checkout, dataset=splits, out_dir=out, compile=compiled, **settings)
    output, _ = python(
        ROOT / "benchmarks/peers/nanogpt_loss.py", out / "ckpt.pt", splits / "val.bin", cwd=checkout
    )
    return Run(run.step_seconds[:steps], run.peak_gib, {"val_loss": float(output.split()[-1])})


def mean_loss(runs: list[Run]) -> str:
    losses = _losses(runs)
    least, most = f"{min(losses):.3f}", f"{max(losses):.3f}"
    return f"{statistics.mean(losses):.3f}" + (f" ({least} to {most})" if least != most else "")


def _outcome(runs: list[Run]) -> str:
    return f"{mean_loss(runs)} in {median(runs, _seconds):.1f} s"


def _losses(runs: list[Run]) -> list[float]:
    return [run.facts["val_loss"] for run in runs]


def _seconds(run: Run) -> float:
    return sum(run.step_seconds)
