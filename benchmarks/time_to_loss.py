"""Tokens and time to nanoGPT's loss on Tiny Shakespeare's characters, compiling included."""

import pickle
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, Row, Run, alternate, median, nanogpt, python, samestep

REFERENCE_LOSS = 1.898  # of nanoGPT's CPU command, over the whole validation split
STEP_TOKENS = 768
FULL_STEPS, SHORT_STEPS, WEB_STEPS = 2000, 200, 400
SEEDS = (1, 2, 3)  # the recipes were tuned on others, and on a slice of the training split

_CPU_COMMAND = {"block_size": 64, "batch_size": 12, "n_layer": 4, "n_head": 4, "n_embd": 128, "beta2": 0.99}


def measure(text: Path, checkout: Path | None, repeats: int) -> list[Row]:
    """The short run, which is timed beside nanoGPT's whole one."""
    seeds = iter(range(SEEDS[0], 1000))
    contenders = {"samestep": {"eager": lambda out: _ours("speedrun-char", text, next(seeds), out)}}
    if checkout:
        whole = partial(_theirs, text, checkout, FULL_STEPS, 1e-3, 100)
        contenders["nanoGPT"] = {"eager": partial(whole, False), "compiled": partial(whole, True)}
    results = alternate(contenders, repeats, _seconds)

    runs = results["samestep"][1]
    ours = f"{_mean_loss(runs)} in {median(runs, _seconds):.1f} s"
    work = f"Shakespeare, {runs[0].facts['tokens']:,} tokens"
    if not checkout:
        return [Row(work, f"nanoGPT: {REFERENCE_LOSS}, not timed", ours, "", f"{REFERENCE_LOSS}")]

    variant, theirs = results["nanoGPT"]
    reached = f"{_mean_loss(theirs[:1])} in {median(theirs, _seconds):.1f} s"
    peer = f"nanoGPT, on {FULL_STEPS * STEP_TOKENS:,}: {reached} ({variant})"
    ratio = median(runs, _seconds) / median(theirs, _seconds)
    return [Row(work, peer, ours, f"{ratio:.3f}x the time", f"{REFERENCE_LOSS} in 0.125x")]


def measure_losses(text: Path, checkout: Path | None) -> list[Row]:
    """What needs no clock: the loss on nanoGPT's budget, and nanoGPT's on the short one."""
    with tempfile.TemporaryDirectory() as scratch:
        runs = [_ours("shakespeare-char", text, seed, Path(scratch, f"run{seed}")) for seed in SEEDS]
        work = f"Shakespeare, {FULL_STEPS * STEP_TOKENS:,} tokens"
        rows = [Row(work, f"nanoGPT: {REFERENCE_LOSS}", _mean_loss(runs), "", "1.59")]
        if checkout:
            tried = {
                rate: _theirs(text, checkout, SHORT_STEPS, rate, 20, False, Path(scratch, f"theirs{rate}"))
                for rate in (2e-3, 4e-3, 8e-3, 1.6e-2)
            }
            rate = min(tried, key=lambda rate: tried[rate].facts["val_loss"])
            peer = f"nanoGPT, its schedule fitted to them (rate {rate:g}): {_mean_loss([tried[rate]])}"
            rows.append(Row(f"Shakespeare, {SHORT_STEPS * STEP_TOKENS:,} tokens", peer, "", "", ""))
    return rows


def measure_web_text(documents: Path) -> list[Row]:
    """`shakespeare-char` on other text: Muon beside AdamW at the best of three rates."""
    keys = {
        "tokenizer": "bytes",
        "data.train": documents,
        "train.steps": WEB_STEPS,
        "eval.every": 0,
        "samples.prompts": [],
    }
    with tempfile.TemporaryDirectory() as scratch:
        muon = samestep("shakespeare-char", Path(scratch, "muon"), keys).facts["val_loss"]
        adam = {"optim.name": "adamw", "optim.betas": [0.9, 0.99], "schedule.warmup_steps": 20}
        losses = {
            rate: samestep(
                "shakespeare-char", Path(scratch, f"adam{number}"), keys | adam | {"optim.lr": rate}
            ).facts["val_loss"]
            for number, rate in enumerate((2e-3, 5e-3, 1e-2))
        }
    rate = min(losses, key=losses.__getitem__)
    peer = f"samestep's AdamW (rate {rate:g}): {losses[rate]:.3f}"
    return [
        Row(
            f"{documents.name} as bytes, {WEB_STEPS * STEP_TOKENS:,} tokens",
            peer,
            f"Muon: {muon:.3f}",
            "",
            "lower",
        )
    ]


def _ours(recipe: str, text: Path, seed: int, out: Path) -> Run:
    return samestep(recipe, out, {"data.train": text, "seed": seed, "eval.every": 0, "samples.prompts": []})


def _theirs(
    text: Path, checkout: Path, steps: int, rate: float, warmup: int, compiled: bool, out: Path
) -> Run:
    characters = np.frombuffer(text.read_bytes(), np.uint8)
    alphabet, ids = np.unique(characters, return_inverse=True)
    cut = int(len(ids) * 0.9)
    out.mkdir()
    ids[:cut].astype(np.uint16).tofile(out / "train.bin")
    ids[cut:].astype(np.uint16).tofile(out / "val.bin")
    (out / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(alphabet)}))

    schedule = {"max_iters": steps, "lr_decay_iters": steps, "eval_interval": steps, "warmup_iters": warmup}
    rates = {"learning_rate": rate, "min_lr": rate / 10}
    run = nanogpt(checkout, dataset=out, out_dir=out, compile=compiled, **_CPU_COMMAND, **schedule, **rates)
    output, _ = python(
        ROOT / "benchmarks/peers/nanogpt_loss.py", out / "ckpt.pt", out / "val.bin", cwd=checkout
    )
    return Run(run.step_seconds[:steps], run.peak_gib, {"val_loss": float(output.split()[-1])})


def _seconds(run: Run) -> float:
    return sum(run.step_seconds)


def _mean_loss(runs: list[Run]) -> str:
    losses = [run.facts["val_loss"] for run in runs]
    spread = f" ({min(losses):.3f} to {max(losses):.3f})" if len(runs) > 1 else ""
    return f"{statistics.mean(losses):.3f}{spread}"
