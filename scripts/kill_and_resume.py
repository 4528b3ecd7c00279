"""Kill a run with SIGKILL at seeded moments, and check that it ends exactly as an unbroken one does.

The run has three phases, a mirror, and garbage in its data that makes the guard roll back. Kills are aimed at
saves, rollbacks, uploads, restores and plain steps. Now and then the run's folder is deleted as well.
The mirror is on an S3 server that this starts on loopback, so it needs the extra `test`.

    python scripts/kill_and_resume.py [--kills 50] [--seed 0] [--layout accelerate_configs/cpu_ddp.yaml]
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import psutil

STEPS_PER_KILL, LEAST_STEPS = 6, 60
STEP_TOKENS = 8 * 16
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "sleeps", "well"]
PRELOADED = ["samestep.training.trainer", "transformers.models.gpt2.modeling_gpt2", "torch._dynamo", "s3fs"]

# A thread is in the first place that has a function on its stack.
PLACES = {
    "restore": {"Mirror._fetched", "Mirror._install", "MirrorFolder.download.<locals>.fetch"},
    "rollback": {"Trainer._roll_back"},
    "save": {"Saver._write", "Saver._rotate"},
    "upload": {"Mirror._sync", "MirrorFolder.upload.<locals>.send"},
}
# The calls on files that a place makes, or somewhat fewer.
CALLS = {"restore": 40, "rollback": 80, "save": 60, "upload": 100}
AUDITED = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate"}
CLOCKED = ("time", "tokens_per_s", "mfu", "memory")


@dataclass
class Attempt:
    """One start of the run. Its moment is counted in steps and calls, so no machine outruns it."""

    folder: str
    overrides: dict[str, Any]
    step: int | None = None  # from which it is to be killed; never, if None
    calls: dict[str, int] = field(default_factory=dict)  # that each place may make until then
    seconds: float | None = None  # or the time that it has left from that step

    def run(self) -> None:
        """In the process that trains."""
        from samestep import train

        multiprocessing.set_start_method(
            None, force=True
        )  # not the fork server's, whose locks outlive a kill
        os.chdir(self.folder)
        for descriptor in (1, 2):
            os.dup2(os.open("log.txt", os.O_WRONLY | os.O_APPEND), descriptor)

        self._is_due = False
        if self.step is not None and os.environ.get("RANK", "0") == "0":
            sys.addaudithook(self._on_call)
        train("recipe.yaml", self.overrides, on_step=self._on_step)

    def _on_step(self, line: dict[str, Any]) -> None:
        if self.step is None or line["step"] < self.step:
            return
        if line["step"] >= self.step + STEPS_PER_KILL:
            self._freeze()
        if not self._is_due and self.seconds is not None:
            threading.Timer(self.seconds, self._freeze).start()
        self._is_due = True

    def _on_call(self, event: str, _: object) -> None:
        place = place_of(sys._getframe()) if event in AUDITED else None
        if place in self.calls and (self._is_due or place in ("restore", "rollback")):
            self.calls[place] -= 1
            if self.calls[place] < 0:
                self._freeze()

    def _freeze(self) -> None:
        """Say where the threads are, and hold still for the kill."""
        self.calls = {}
        places = {place_of(frame) for frame in sys._current_frames().values()}
        Path("frozen").symlink_to(",".join(filter(None, places)) or "none")  # a link appears whole
        os.kill(os.getpid(), signal.SIGSTOP)


def place_of(frame: FrameType) -> str | None:
    names = {found.f_code.co_qualname for found, _ in traceback.walk_stack(frame)}
    return next((place for place, functions in PLACES.items() if names & functions), None)


def write_inputs(folder: Path, steps: int, draw: random.Random) -> None:
    """Dropout is on, the data runs to several epochs, and rotation keeps one checkpoint."""
    for name in ("planted", "clean"):
        text = " ".join(draw.choices(WORDS, k=40 * STEP_TOKENS)).encode()
        tokens = np.frombuffer(text[: 170 * STEP_TOKENS], np.uint8).astype(np.uint16)
        if name == "planted":  # more than one rollback passes over
            tokens[24 * STEP_TOKENS : 46 * STEP_TOKENS] = draw.choices(range(128, 256), k=22 * STEP_TOKENS)
        np.save(folder / f"{name}.npy", tokens)

    mix = [{"path": "planted.npy", "weight": 3}, {"path": "clean.npy", "weight": 1}]
    recipe = {
        "tokenizer": "bytes",
        "model": {"config": {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 32, "resid_pdrop": 0.1}},
        "data": {"train": "planted.npy", "seq_len": 16, "val_fraction": 0.05, "shuffle": False},
        "train": {"steps": steps, "batch_tokens": STEP_TOKENS, "micro_batch_size": 4, "device": "cpu"},
        "phases": [
            {"start": 30, "train": {"batch_tokens": 6 * 16}},  # within the first garbage
            {"start": steps * 3 // 4, "data": {"train": mix, "seq_len": 32}, "train": {"batch_tokens": 128}},
        ],
        "optim": {"lr": 0.01},
        "guard": {"spikes": "rollback"},
        "eval": {"every": 5, "tokens": 64},
        "checkpoint": {"every": 3, "keep": 1, "keep_every": 100, "keep_best": True},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))


def make(attempt: Attempt, layout: Path | None) -> list[str]:
    """Returns the places that it was killed in."""
    log, frozen = Path(attempt.folder, "log.txt"), Path(attempt.folder, "frozen")
    log.write_text("")
    if layout:
        launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(layout)]
        with log.open("a") as file:
            words = [*launcher, __file__, "--attempt", json.dumps(asdict(attempt))]
            launched = subprocess.Popen(words, stdout=file, stderr=file)
        pid, status = launched.pid, launched.poll
    else:  # forked from a process that has imported the libraries, which takes longer than an attempt
        forked = multiprocessing.get_context("forkserver").Process(target=attempt.run)
        forked.start()
        pid, status = forked.pid or 0, lambda: forked.exitcode

    while not frozen.is_symlink():
        if status() == 0 and attempt.step is None:
            return []
        if status() is not None:
            raise SystemExit(f"the run ended with status {status()}:\n{log.read_text()}")
        time.sleep(0.01)

    members = [leader := psutil.Process(pid), *leader.children(recursive=True)]
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    while status() is None:
        time.sleep(0.01)
    psutil.wait_procs(members, timeout=5)

    places = str(frozen.readlink()).split(",")
    frozen.unlink()
    return places


@contextlib.contextmanager
def loopback_bucket() -> Iterator[str]:
    """Meanwhile the environment sends every S3 client there, with dummy keys."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.buckets import new_bucket, serving

    with serving() as port, new_bucket(port) as bucket:
        yield bucket.url


def outcome_of(run: Path) -> dict[str, Any]:
    """What does not depend on the clock."""
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    metrics = [{key: line[key] for key in line if not any(part in key for part in CLOCKED)} for line in lines]
    best = min((line["val_loss"], line["step"]) for line in lines if "val_loss" in line)[1]
    return {
        "weights": (run / "model/model.safetensors").read_bytes(),
        "metrics": metrics,
        "skips": json.loads((run / "run.json").read_text())["skips"],
        "best checkpoint": (run / f"checkpoints/step-{best:08d}").is_dir(),
    }


def check(folder: Path, kills: int, draw: random.Random, layout: Path | None, mirror: str) -> bool:
    steps = max(LEAST_STEPS, (kills + 2) * STEPS_PER_KILL)
    write_inputs(folder, steps, draw)
    make(Attempt(str(folder), {"run_dir": "unbroken"}), layout)
    expected, rollbacks = outcome_of(folder / "unbroken"), (folder / "log.txt").read_text().count("Back to")

    run, counts, losses = folder / "killed", Counter[str](), 0
    overrides = {"run_dir": run.name, "checkpoint.mirror": mirror}
    for kill in range(kills):
        aim = ("save", "upload", "step", "restore", "save", "upload", "step")[kill % 7]
        aims = {aim, "rollback"} if draw.random() < 0.8 else {aim}
        if aim == "restore" or draw.random() < 0.05:
            shutil.rmtree(run, ignore_errors=True)
            losses += 1

        attempt = Attempt(
            str(folder),
            overrides | {"checkpoint.background": draw.random() < 0.5},
            step=(kill + 1) * (steps - 2 * STEPS_PER_KILL) // kills,
            calls={place: draw.randrange(most) for place, most in CALLS.items() if place in aims},
            seconds=draw.uniform(0, 0.05) if aim == "step" else None,
        )
        counts.update(make(attempt, layout))

    different: set[str] = set()
    for _ in range(2):  # the second time, all comes from the mirror
        make(Attempt(str(folder), overrides), layout)
        different |= {key for key, value in outcome_of(run).items() if value != expected[key]}
        shutil.rmtree(run)

    print(f"{steps} steps, {rollbacks} rollbacks, {kills} kills, and the run's folder deleted {losses} times")
    print("Kills inside, of which some are in two at once:")
    for place in [*PLACES, "none"]:
        print(f"  {place}: {counts[place]}")
    if different:
        print(f"DIFFERENT from an unbroken run: {', '.join(sorted(different))}")
    else:
        print("Weights and metrics are bit-identical to an unbroken run's")
    return not different


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--layout", type=Path, help="a config for `accelerate launch`; one process if left out"
    )
    parser.add_argument("--mirror", help="another URL or folder under which to make the mirror, and leave it")
    parser.add_argument("--attempt", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.attempt:
        Attempt(**json.loads(args.attempt)).run()
        return 0

    multiprocessing.set_forkserver_preload(["__main__", *PRELOADED])
    place = contextlib.nullcontext(args.mirror) if args.mirror else loopback_bucket()
    with tempfile.TemporaryDirectory() as name, place as url:
        mirror = f"{url.rstrip('/')}/{Path(name).name}"
        return 0 if check(Path(name), args.kills, random.Random(args.seed), args.layout, mirror) else 1


if __name__ == "__main__":
    sys.exit(main())
