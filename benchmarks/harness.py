"""Running contenders in turn, each as a process of its own."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

GIB = 1 << 30
ROOT = Path(__file__).resolve().parents[1]
CLEAN_EXITS = (0, 75)  # the second is that of a run that stopped early and saved


@dataclass(frozen=True)
class Row:
    """A line of the table."""

    work: str
    peer: str
    ours: str
    ratio: str
    target: str


@dataclass(frozen=True)
class Run:
    step_seconds: list[float]
    peak_gib: float  # of the whole process, from start to exit
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def steady_seconds(self) -> float:
        """A step's time, once the first has paid for any compiling."""
        return statistics.median(self.step_seconds[1:])


def python(*words: object, cwd: Path = ROOT) -> tuple[str, float]:
    """The output and the peak memory in GiB of this interpreter, given `words`."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, words)], cwd=cwd, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if process.returncode not in CLEAN_EXITS:
        raise RuntimeError(f"{words} failed:\n{output[-3000:]}")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB


def samestep(
    recipe: str | dict[str, Any], run_dir: Path, overrides: Mapping[str, Any], layout: str | None = None
) -> Run:
    """An ordinary `samestep train`, on the CPU unless told otherwise. The facts are its last metrics."""
    _, peak = python(*train_words(recipe, run_dir, overrides, layout))
    return train_run(run_dir, peak)


def train_words(
    recipe: str | dict[str, Any], run_dir: Path, overrides: Mapping[str, Any], layout: str | None = None
) -> list[object]:
    config = ROOT / f"accelerate_configs/{layout}.yaml"
    launcher = ["-m", "accelerate.commands.launch", "--config_file", config] if layout else []
    if isinstance(recipe, dict):
        (path := run_dir.with_suffix(".yaml")).write_text(json.dumps(recipe))
        recipe = str(path)
    keys = {"run_dir": run_dir, "train.device": "cpu", **overrides}
    words = [f"{key}={json.dumps(value, default=str)}" for key, value in keys.items()]
    return [*launcher, "-m", "samestep", "train", recipe, *words]


def train_run(run_dir: Path, peak_gib: float = math.nan) -> Run:
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    seconds = [after["train_time"] - before["train_time"] for before, after in pairwise(lines)]
    return Run(seconds, peak_gib, lines[-1])


def nanogpt(checkout: Path, **settings: object) -> Run:
    """Its own train.py, timed by its own log, with no evaluation."""
    fixed = {
        "device": "cpu",
        "dtype": "float32",
        "eval_iters": 0,
        "log_interval": 1,
        "gradient_accumulation_steps": 1,
    }
    output, peak = python(
        "train.py", *(f"--{key}={value}" for key, value in (fixed | settings).items()), cwd=checkout
    )
    return Run([float(time) / 1000 for time in re.findall(r"time ([\d.]+)ms", output)], peak)


def peer(module: str, **settings: object) -> Run:
    """A module of `benchmarks.peers`, which takes its settings as JSON and prints its facts as JSON."""
    return peer_run(*python(*peer_words(module, **settings)))


def peer_words(module: str, **settings: object) -> list[object]:
    return ["-m", f"benchmarks.peers.{module}", json.dumps(settings, default=str)]


def peer_run(output: str, peak_gib: float = math.nan) -> Run:
    facts = printed_json(output, "step_seconds")
    return Run(facts.pop("step_seconds"), peak_gib, facts)


def printed_json(output: str, first_key: str) -> dict[str, Any]:
    """The object that a process printed on one line, among whatever its libraries did."""
    return json.loads(next(line for line in output.splitlines() if line.startswith(f'{{"{first_key}"')))


def modes(run: Callable[[bool, Path], Run], compiling: bool) -> dict[str, Callable[[Path], Run]]:
    """The variants of a contender whose first argument says whether to compile."""
    return {"eager": partial(run, False)} | ({"compiled": partial(run, True)} if compiling else {})


def alternate(
    contenders: Mapping[str, Mapping[str, Callable[[Path], Run]]], repeats: int, cost: Callable[[Run], float]
) -> dict[str, tuple[str, list[Run]]]:
    """Each contender's best variant and its runs. The first round tries every variant."""

    def attempt(name: str, variant: str) -> Run:
        with tempfile.TemporaryDirectory() as scratch:
            run = contenders[name][variant](Path(scratch, "run"))
        print(f"  {name}, {variant}: {cost(run):.3f} s, {run.peak_gib:.2f} GiB", file=sys.stderr)
        return run

    results = {}
    for name, variants in contenders.items():
        tried = {variant: attempt(name, variant) for variant in variants}
        best = min(tried, key=lambda variant, tried=tried: cost(tried[variant]))  # type: ignore[misc]
        results[name] = best, [tried[best]]
    for _ in range(repeats - 1):
        for name, (variant, runs) in results.items():
            runs.append(attempt(name, variant))
    return results


def median(runs: Sequence[Run], measure: Callable[[Run], float]) -> float:
    return statistics.median(map(measure, runs))


def write_tokens(folder: Path, count: int, vocabulary: int = 50257) -> Path:
    """Random ids as nanoGPT's train.bin and val.bin. The time of a step does not depend on the text."""
    import numpy as np

    folder.mkdir(parents=True, exist_ok=True)
    for name, size in [("train.bin", count), ("val.bin", 4096)]:
        np.random.default_rng(size).integers(vocabulary, size=size, dtype=np.uint16).tofile(folder / name)
    return folder
