"""Kill a run with SIGKILL at seeded moments, and check that it ends exactly as an unbroken one does.

Every other kill falls inside a save. The rest fall anywhere from the start of training onwards.

    python scripts/kill_and_resume.py [--kills 50] [--seed 0] [--layout accelerate_configs/cpu_ddp.yaml]
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

STEPS_PER_KILL = 6
# Dropout is on, and the data runs to several epochs. Only one checkpoint is kept.
RECIPE = {
    "tokenizer": "bytes",
    "model": {"config": {"n_layer": 2, "n_head": 2, "n_embd": 128, "n_positions": 64, "resid_pdrop": 0.1}},
    "data": {"train": "text.txt", "seq_len": 64, "val_fraction": 0.1},
    "train": {"batch_tokens": 512, "micro_batch_size": 2, "device": "cpu"},
    "eval": {"every": 5, "tokens": 512},
    "checkpoint": {"every": 2, "keep": 1},
}


def start(folder: Path, run: str, layout: Path | None, *overrides: str) -> subprocess.Popen[bytes]:
    launcher = ["-m", "accelerate.commands.launch", "--config_file", str(layout.resolve())] if layout else []
    command = [
        sys.executable,
        *launcher,
        "-m",
        "samestep",
        "train",
        "recipe.yaml",
        f"run_dir={run}",
        *overrides,
    ]
    with (folder / "log.txt").open("wb") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


def wait_for(happened: Callable[[], bool], process: subprocess.Popen[bytes], folder: Path) -> None:
    while not happened():
        if process.poll() is not None:
            raise SystemExit(f"the run ended before its kill:\n{(folder / 'log.txt').read_text()}")
        time.sleep(0.0005)


def kill_once(folder: Path, layout: Path | None, draw: random.Random, *, in_save: bool) -> bool:
    """Returns whether a save was cut short."""
    run = folder / "killed"
    metrics = run / "metrics.jsonl"

    def written() -> int:
        return metrics.stat().st_mtime_ns if metrics.exists() else 0

    def saving() -> bool:
        return any(run.glob("checkpoints/.step-*"))

    before = written()
    process = start(folder, "killed", layout, f"checkpoint.background={draw.random() < 0.5}")
    wait_for(lambda: written() != before, process, folder)
    members = [leader := psutil.Process(process.pid), *leader.children(recursive=True)]

    # Moments are counted in lines of metrics, so that a faster machine does not finish the run first.
    for _ in range(draw.randrange(STEPS_PER_KILL - 2)):
        before = written()
        wait_for(lambda before=before: written() != before, process, folder)  # type: ignore[misc]
    if in_save:
        wait_for(saving, process, folder)
    time.sleep(draw.uniform(0, 0.005 if in_save else 0.03))

    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    psutil.wait_procs(members, timeout=5)
    return saving()


def finish(folder: Path, run: str, layout: Path | None) -> tuple[bytes, list[list[float | None]]]:
    """The final weights, and the metrics that do not depend on the clock."""
    if start(folder, run, layout).wait():
        raise SystemExit((folder / "log.txt").read_text())
    lines = map(json.loads, (folder / run / "metrics.jsonl").read_text().splitlines())
    metrics = [[line.get(key) for key in ("step", "loss", "grad_norm", "val_loss")] for line in lines]
    return (folder / run / "model/model.safetensors").read_bytes(), metrics


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--layout", type=Path, help="a config for `accelerate launch`; one process if left out"
    )
    args = parser.parse_args()

    draw = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe = RECIPE | {"train": {**RECIPE["train"], "steps": (args.kills + 2) * STEPS_PER_KILL}}  # type: ignore[dict-item]
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        (folder / "text.txt").write_text(" ".join(str(draw.randrange(1000)) for _ in range(2000)))

        cut = sum(kill_once(folder, args.layout, draw, in_save=kill % 2 == 1) for kill in range(args.kills))
        same = finish(folder, "killed", args.layout) == finish(folder, "unbroken", args.layout)

    verdict = "bit-identical to" if same else "DIFFERENT from"
    print(f"{args.kills} kills, {cut} of them inside a save: weights and metrics {verdict} an unbroken run's")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
