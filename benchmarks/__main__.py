"""Print the table of benchmarks on this machine's CPU. Run nothing else meanwhile.

A part whose sample file or checkout is absent is left out, with a note. docs/benchmarks.md names the files.
"""

import argparse
import json
import os
import platform
import re
import sys
import time
from collections.abc import Callable
from dataclasses import astuple
from importlib import metadata
from pathlib import Path

from benchmarks import (
    capped_head,
    estimates,
    instructions,
    preferences,
    scaling,
    start_up,
    step,
    storage,
    time_to_loss,
    web_text,
    width_transfer,
)
from benchmarks.harness import Row, python

# This process loads no model, since a child's peak memory counts its parent's at the moment it starts.

QUICK_PARTS = ("time-to-loss", "small-step", "capped-head", "start-up")


def _script(name: str, *words: object) -> dict:
    output, _ = python("-m", f"benchmarks.{name}", *words)
    return json.JSONDecoder().raw_decode("{" + f"\n{output}".rpartition("\n{\n")[2])[0]


def _prepare(documents: Path, repeats: int) -> list[Row]:
    found = _script("prepare", "--sample", documents, "--repeats", repeats)
    rates = [f"{found[f'{name}_mb_per_s']:.1f} MB/s" for name in ("tiktoken", "samestep")]
    return [
        Row("`prepare`, 200 MB", f"bare tiktoken: {rates[0]}", rates[1], f"{found['ratio']:.2f}x", "0.9x")
    ]


def _hellaswag(items: Path, repeats: int) -> list[Row]:
    found = _script("hellaswag", items, "--repeats", repeats)
    theirs, ours = (
        "{seconds:.0f} s; {acc} and {acc_norm} right".format(**found[name])
        for name in ("lm_eval", "samestep")
    )
    work = f"HellaSwag, GPT-2, {found['items']} items"
    return [Row(work, f"lm-eval: {theirs}", ours, f"{found['time_ratio']:.2f}x the time", "0.5x")]


def _parts(
    checkout: Path | None, repeats: int | None = None, compiling: bool = True
) -> dict[str, tuple[str | None, Callable[[Path], list[Row]]]]:
    """Each part's sample file, and what measures it. Those that need no clock come last."""
    shakespeare, c4, tasks = "tinyshakespeare.txt", "c4_sample.jsonl", "self_instruct_seed_tasks.jsonl"
    short, long = repeats or 3, repeats or 1  # the rounds of the short parts, and of the long ones
    return {
        "small-step": (None, lambda _: step.measure(step.SMALL, checkout, short, compiling)),
        "large-step": (None, lambda _: step.measure(step.LARGE, checkout, short, compiling)),
        "start-up": (None, lambda _: start_up.measure(short)),
        "scaling": (None, lambda _: scaling.measure(short)),
        "storage": (None, lambda _: storage.measure(short)),
        "prepare": (c4, lambda file: _prepare(file, short)),
        "time-to-loss": (shakespeare, lambda file: time_to_loss.measure(file, checkout, long, compiling)),
        "web-text": (c4, lambda file: web_text.measure(file, checkout, long, compiling)),
        "instructions": (tasks, lambda file: instructions.measure(file, long, instructions.VARIANTS)),
        "stock-loss": (tasks, lambda file: instructions.measure(file, long, instructions.STOCK_LOSS)),
        "lora": (tasks, lambda file: instructions.measure_lora(file, long)),
        "dpo": (tasks, lambda file: preferences.measure(file, long)),
        "hellaswag": ("hellaswag_val_200.jsonl", lambda file: _hellaswag(file, long)),
        "capped-head": (None, lambda _: capped_head.measure(short)),
        "estimates": (None, lambda _: estimates.measure()),
        "small-gpu": (None, lambda _: estimates.measure_small()),
        "layouts": (None, lambda _: estimates.measure_layouts()),
        "losses": (shakespeare, lambda file: time_to_loss.measure_losses(file, checkout, long)),
        "width-transfer": (shakespeare, width_transfer.measure),
    }


def _hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    return f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores, fp32; {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(_parts(None))}")
    parser.add_argument("--nanogpt", type=Path, help="a checkout of karpathy/nanoGPT, to compare with")
    parser.add_argument(
        "--samples", type=Path, default=os.environ.get("SAMESTEP_SAMPLES", "data"), help="their folder"
    )
    parser.add_argument(
        "--repeats", type=int, help="rounds of each part (default: 3, or 1 of the long parts)"
    )
    parser.add_argument(
        "--quick", action="store_true", help=f"one round, uncompiled, of {', '.join(QUICK_PARTS)}"
    )
    args = parser.parse_args()

    repeats = args.repeats or (1 if args.quick else None)
    parts = _parts(args.nanogpt and args.nanogpt.resolve(), repeats, not args.quick)
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    if args.nanogpt and not (args.nanogpt / "train.py").is_file():
        parser.error(f"--nanogpt: {args.nanogpt} has no train.py")

    print(f"{_hardware()}\n\n| Work | Peer | samestep | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    failed = []
    for name in args.parts or (QUICK_PARTS if args.quick else parts):
        sample, measure = parts[name]
        file, began = args.samples.resolve() / (sample or ""), time.monotonic()
        if sample and not file.is_file():
            print(f"{name} is left out: there is no {file}", file=sys.stderr)
            continue
        try:
            for row in measure(file):
                print(f"| {' | '.join(astuple(row))} |", flush=True)
        except RuntimeError as error:  # a contender's process; the other parts still run
            failed.append(name)
            print(error, file=sys.stderr)
        print(f"{name} took {(time.monotonic() - began) / 60:.1f} minutes", file=sys.stderr)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
