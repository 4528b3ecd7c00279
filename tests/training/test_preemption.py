"""Real signals, sent to real processes."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from samestep import export, train
from tests.launching import ROOT, launch_command, recipe_file
from tests.tiny import curve, record_of, tiny_recipe, write_text


class Running:
    """A run that is far too long to finish, and all of its processes."""

    def __init__(self, command, run, log):
        self.run, self.log = run, log
        with log.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file)
        self.members = []

    def wait_until(self, happened):
        deadline = time.monotonic() + 240
        while not happened():
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)
        self.members = psutil.Process(self.process.pid).children(recursive=True)

    def wait_for_step(self, step):
        metrics = self.run / "metrics.jsonl"
        self.wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > step)

    def rank(self, number):
        return next(member for member in self.members if member.environ().get("RANK") == str(number))

    def ended(self):
        status = self.process.wait(120)
        _, alive = psutil.wait_procs(self.members, timeout=60)
        assert not [member for member in alive if member.status() != psutil.STATUS_ZOMBIE]
        return status

    def assert_saved(self):
        assert record_of(self.run)["status"] == "stopped", self.log.read_text()
        last = curve(self.run, "step")[-1]
        assert [path.name for path in (self.run / "checkpoints").iterdir()] == [f"step-{last:08d}"]
        export(self.run, self.run.parent / "whole")


@pytest.fixture
def started(tmp_path, text):
    runs = []

    def start(layout, data=text, **keys):
        recipe = tiny_recipe(tmp_path / "run", data, train__steps=100_000, checkpoint__every=0, **keys)
        words = ["-m", "samestep", "train", recipe_file(recipe, tmp_path / "recipe.yaml")]
        command = launch_command(layout, *words) if layout else [sys.executable, *words]
        runs.append(Running(command, tmp_path / "run", tmp_path / "log.txt"))
        return runs[-1]

    yield start
    for running in runs:
        running.process.kill()
        for member in running.members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def test_ctrl_c_twice_saves_and_exits_with_75(started, tmp_path):
    running = started(None)
    running.wait_for_step(3)
    for _ in range(2):
        running.process.send_signal(signal.SIGINT)
        time.sleep(0.01)

    assert running.ended() == 75
    running.assert_saved()
    assert "Traceback" not in running.log.read_text()

    last = curve(running.run, "step")[-1]
    train(tmp_path / "recipe.yaml", {"train.stop_at_step": last + 2})
    assert curve(running.run, "step") == list(range(last + 3))


@pytest.mark.slow
def test_a_signal_to_one_rank_during_an_evaluation_stops_all(started, tmp_path):
    long = write_text(tmp_path / "long.txt", words=300_000)
    running = started("cpu_fsdp", long, data__val_fraction=0.9, eval__tokens=10**7)
    running.wait_until((running.run / "checkpoints").exists)
    time.sleep(1)
    running.rank(1).send_signal(signal.SIGUSR1)

    running.ended()
    running.assert_saved()
    assert curve(running.run, "val_loss") == []


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_signal_to_the_launcher_saves(started, number):
    running = started("cpu_ddp", parallel__pipeline_stages=2)
    running.wait_for_step(2)
    running.process.send_signal(number)
    running.ended()
    running.assert_saved()
    assert "stage 1: head, blocks" in running.log.read_text()


@pytest.mark.slow
def test_the_ranks_save_and_end_when_their_launcher_is_killed(started):
    running = started("cpu_ddp")
    running.wait_for_step(2)
    running.process.kill()
    running.ended()
    running.assert_saved()


@pytest.mark.slow
def test_a_dead_rank_ends_the_others(started):
    running = started("cpu_ddp")
    running.wait_for_step(2)
    running.rank(1).kill()
    assert running.ended() != 0
    assert record_of(running.run)["status"] == "failed"
    assert "SIGKILL" in running.log.read_text()


def test_a_save_that_outlasts_the_launchers_grace_is_warned_of(tmp_path, text, monkeypatch, capfd):
    from torch.distributed.launcher.api import LaunchConfig

    from samestep.parallel import launch, launcher

    monkeypatch.setattr(launch, "find_launcher", lambda: launcher.Launcher(os.getppid()))
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")
    if not hasattr(LaunchConfig, "shutdown_timeout"):  # torch 2.11's launcher ignores that variable
        assert launcher.Launcher(os.getppid()).grace_seconds == 30
        monkeypatch.setattr(launcher, "_GRACE_TOGETHER", 0)
    train(tiny_recipe(tmp_path, text, checkpoint__every=1))
    assert capfd.readouterr().err.count("the launcher kills the run 0 s after a signal") == 1


@pytest.mark.slow
def test_a_run_killed_at_seeded_moments_ends_bit_identical():
    command = [sys.executable, ROOT / "scripts/kill_and_resume.py", "--kills", "4"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "bit-identical" in done.stdout
    assert "2 rollbacks, 4 kills" in done.stdout
    assert "restore: 1" in done.stdout
