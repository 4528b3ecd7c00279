"""Tokens and time to nanoGPT's loss on Tiny Shakespeare's characters."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, Run, samestep
from benchmarks.race import FIRST_SEED, FULL_STEPS, STEP_TOKENS, cpu_recipe, mean_loss, race, write_splits

REFERENCE_LOSS = 1.898  # of nanoGPT's CPU command, over the whole validation split
SHORT_STEPS = 200


def measure(text: Path, checkout: Path | None, repeats: int, compiling: bool) -> list[Row]:
    """The short run, which is timed beside nanoGPT's whole one."""
    with tempfile.TemporaryDirectory() as scratch:
        theirs = (
            partial(cpu_recipe, checkout, _characters(text, Path(scratch)), rate=1e-3) if checkout else None
        )
        ours = partial(_ours, "speedrun-char", text)
        return [race("Shakespeare", ours, theirs, repeats, f"{REFERENCE_LOSS}, 8 times sooner", compiling)]


def measure_losses(text: Path, checkout: Path | None, repeats: int) -> list[Row]:
    """What needs no clock: the loss on nanoGPT's budget, and nanoGPT's on the short one."""
    with tempfile.TemporaryDirectory() as scratch:
        seeds = range(FIRST_SEED, FIRST_SEED + repeats)
        runs = [_ours("shakespeare-char", text, seed, Path(scratch, f"run{seed}")) for seed in seeds]
        work = f"Shakespeare, {FULL_STEPS * STEP_TOKENS:,} tokens"
        rows = [Row(work, f"nanoGPT: {REFERENCE_LOSS}", mean_loss(runs), "", "1.59")]
        if checkout:
            short = partial(cpu_recipe, checkout, _characters(text, Path(scratch)), False, steps=SHORT_STEPS)
            tried = {
                rate: short(Path(scratch, f"theirs{rate}"), rate=rate) for rate in (2e-3, 4e-3, 8e-3, 1.6e-2)
            }
            rate = min(tried, key=lambda rate: tried[rate].facts["val_loss"])
            peer = f"nanoGPT, its schedule fitted to them (rate {rate:g}): {mean_loss([tried[rate]])}"
            rows.append(Row(f"Shakespeare, {SHORT_STEPS * STEP_TOKENS:,} tokens", peer, "", "", ""))
    return rows


def _ours(recipe: str, text: Path, seed: int, out: Path) -> Run:
    return samestep(recipe, out, {"data.train": text, "seed": seed, "eval.every": 0, "samples.prompts": []})


def _characters(text: Path, folder: Path) -> Path:
    alphabet, ids = np.unique(np.frombuffer(text.read_bytes(), np.uint8), return_inverse=True)
    cut = int(len(ids) * 0.9)
    return write_splits(folder, ids[:cut], ids[cut:], len(alphabet))
