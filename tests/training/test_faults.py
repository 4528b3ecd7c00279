"""What befalls a run from outside, and settings that would mislead."""

import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from samestep import train
from samestep.config.training import Train
from samestep.training.stops import Stops
from samestep.training.trackers import Trackers
from tests.launching import launch, recipe_file
from tests.tiny import assert_same_run, curve, metrics_of, record_of, tiny_recipe

MODULE = "tests.training.test_faults"


def after_step(step, act):
    """What `Trackers.log` becomes, so that the main process does `act` once that step is reported."""
    stock = Trackers.log
    return lambda self, line: (stock(self, line), line["step"] == step and act())


def delete_cache():
    shutil.rmtree(os.environ["SAMESTEP_CACHE"])


@pytest.mark.parametrize("every", [0, 2], ids=["in training", "in validation"])
def test_a_run_whose_cache_is_deleted_saves_and_then_resumes(tmp_path, text, monkeypatch, capsys, every):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    recipe = tiny_recipe(tmp_path / "run", text, train__steps=8, eval__every=every)
    with monkeypatch.context() as patch:
        patch.setattr(Trackers, "log", after_step(1, delete_cache))
        stopped = train(recipe)

    assert (stopped.status, record_of(stopped.run_dir)["stopped_by"]) == ("stopped", "unreadable data")
    assert stopped.step == 2 if every else 1 <= stopped.step <= 3
    assert (stopped.run_dir / f"checkpoints/step-{stopped.step:08d}").is_dir()
    assert "can no longer be read" in capsys.readouterr().err

    assert_same_run(train(recipe).run_dir, train(recipe, {"run_dir": tmp_path / "unbroken"}).run_dir, 0)


@pytest.mark.slow
def test_all_processes_save_when_one_loses_its_data(tmp_path, text):
    recipe = tiny_recipe(tmp_path / "unbroken", text, train__steps=8, eval__every=2)
    done = launch("cpu_ddp", "-m", MODULE, "lose_data", recipe_file(recipe, tmp_path / "recipe.yaml"))
    assert done.returncode == 0, done.stderr[-6000:]

    train(recipe)
    for name in ("training", "validation"):
        assert record_of(tmp_path / name)["stopped_by"] == "unreadable data"
        assert_same_run(train(recipe, {"run_dir": tmp_path / name}).run_dir, tmp_path / "unbroken")


def lose_data(recipe):
    from unittest.mock import patch

    from samestep import InputError
    from samestep.data.text.rows import TextRows

    def failing(held_out):
        calls, stock = [], TextRows.read

        def read(self, indices):
            if (len(self) < 100) == held_out and os.environ["RANK"] == "1":
                calls.append(indices)
                if len(calls) > 3:
                    raise InputError("gone")
            return stock(self, indices)

        return patch.object(TextRows, "read", read)

    for name in ("training", "validation"):
        with failing(name == "validation"):
            assert train(recipe, {"run_dir": Path(recipe).parent / name}).step > 0


@pytest.mark.slow
def test_a_run_whose_terminal_closes_saves(tmp_path, text):
    recipe = tiny_recipe(tmp_path / "run", text, train__steps=100_000, checkpoint__every=0)
    command = [sys.executable, "-m", "samestep", "train", recipe_file(recipe, tmp_path / "recipe.yaml")]
    screen, terminal = pty.openpty()
    in_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    process = subprocess.Popen([sys.executable, "-c", in_terminal, *command], stdin=terminal)
    try:
        metrics, deadline = tmp_path / "run/metrics.jsonl", time.monotonic() + 240
        while not (metrics.exists() and metrics.read_text().count("\n") > 3):
            assert process.poll() is None and time.monotonic() < deadline
            if select.select([screen], [], [], 0.05)[0]:
                os.read(screen, 1 << 16)
        os.close(screen)
        assert process.wait(240) == 75
    finally:
        process.kill()
        os.close(terminal)

    assert record_of(tmp_path / "run")["stopped_by"] == "SIGHUP"
    assert (tmp_path / f"run/checkpoints/step-{curve(tmp_path / 'run', 'step')[-1]:08d}").is_dir()


@pytest.mark.parametrize(("before", "noted"), [(signal.SIG_DFL, "SIGHUP"), (signal.SIG_IGN, None)])
def test_a_hangup_stops_a_run_except_under_nohup(before, noted):
    own = signal.signal(signal.SIGHUP, before)
    try:
        with Stops(None, 0, Train()) as stops:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, own)
    assert stops.signalled == noted


@pytest.mark.parametrize(("tokens", "forgets"), [(32, True), (5 * 16 + 3, False)])
def test_the_best_loss_counts_only_while_the_validation_rows_stay(tmp_path, text, capsys, tokens, forgets):
    recipe = tiny_recipe(tmp_path, text, eval__every=1, checkpoint__keep_best=True)
    train(recipe, {"train.stop_at_step": 2})
    train(recipe, {"eval.tokens": tokens, "optim.lr": 3.0, "optim.clip": 0})  # later steps are far worse

    losses = {line["step"]: line["val_loss"] for line in metrics_of(tmp_path)}
    assert losses[2] < min(losses[3], losses[4])
    best = json.loads((tmp_path / "checkpoints/step-00000004/index.json").read_text())["state"]["progress"]
    assert best["best_step"] == (min((3, 4), key=losses.get) if forgets else 2)
    assert ("no longer counts as the best" in capsys.readouterr().err) == forgets


@pytest.mark.parametrize(
    ("length", "rows", "warning"),
    [
        ({"epochs": 1}, 2000, "train.epochs is 1, but 1 step of 32,000 tokens will make 3.7 passes"),
        ({"tokens": 100}, 100, "train.tokens is 100, but the run will take 1 step of 1,600 tokens"),
        ({"steps": 2}, 2000, "each step will make 3.7 passes"),
        ({"epochs": 1}, 7, None),
        ({"steps": 500}, 100, None),
    ],
)
def test_a_batch_that_is_too_large_for_the_run_is_warned_of(tmp_path, text, capsys, length, rows, warning):
    train(tiny_recipe(tmp_path, text, train=length | {"batch_tokens": 16 * rows, "stop_at_step": 0}))
    said = capsys.readouterr().err
    assert f"warning: {warning}" in said if warning else "warning" not in said


def test_a_later_phases_batch_that_is_too_large_is_warned_of(tmp_path, text, capsys):
    phases = [{"start": 1, "train": {"batch_tokens": 16 * 2000}}]
    length = {"epochs": 1, "batch_tokens": 16, "stop_at_step": 0}
    train(tiny_recipe(tmp_path, text, train=length, phases=phases))
    assert "train.epochs is 1, but 2 steps of 16,008 tokens will make 3.7 passes" in capsys.readouterr().err


@pytest.mark.slow
def test_zeros_loss_scale_moves_as_one_process_does(tmp_path, text):
    pytest.importorskip("deepspeed")
    # A lone token's gradient overflows at the first scales.
    settings = {"precision": "fp16", "steps": 10, "batch_tokens": 1}
    recipe = tiny_recipe(tmp_path / "zero", text, data__seq_len=1, train=settings)
    done = launch("cpu_zero2", "-m", MODULE, "zero_in_fp16", recipe_file(recipe, tmp_path / "recipe.yaml"))
    assert done.returncode == 0, done.stderr[-6000:]

    found, expected = tmp_path / "zero", train(recipe, {"run_dir": tmp_path / "one"}).run_dir
    assert 1 < len(curve(expected, "skipped")) < 9
    assert curve(found, "loss_scale") == curve(expected, "loss_scale")
    norms = [
        [norm or 0.0 for norm in curve(run, "grad_norm")] for run in (found, expected)
    ]  # None if skipped
    assert norms[0] == pytest.approx(norms[1], rel=0.02)


def zero_in_fp16(recipe):
    """DeepSpeed runs fp16 on a CPU, once it is told that it may."""
    from samestep.optim.adamw import import_deepspeed
    from samestep.parallel import launch

    type(import_deepspeed("cpu", "a test").get_accelerator()).is_fp16_supported = lambda _: True
    launch.require_agreement = lambda *_: None
    train(recipe)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
