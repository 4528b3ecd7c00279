import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from samestep import Objective, train
from tests.launching import launch, recipe_file
from tests.tiny import record_of, tiny_recipe

MODULE = "tests.training.test_watchdog"


class Freezing(Objective):
    """The last process freezes after a few steps."""

    def __init__(self, how):
        self.how, self.calls = how, []

    def loss(self, scores, batch):
        self.calls.append(None)
        if (
            len(self.calls) > 12
            and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        ):
            stand_still() if self.how == "sleep" else os.kill(os.getpid(), signal.SIGSTOP)
        return scores.cross_entropy, {}


def stand_still():
    time.sleep(600)


def slow_evaluation(scorer):
    time.sleep(2)
    return 0


def hanging(tmp_path, text, seconds):
    recipe = tiny_recipe(tmp_path / "run", text, train__steps=20, guard__hang_minutes=seconds / 60)
    return recipe_file(recipe, tmp_path / "recipe.yaml")


@pytest.mark.slow
def test_a_run_that_stands_still_ends_with_its_stack_though_a_long_evaluation_did_not(tmp_path, text):
    command = [sys.executable, "-m", MODULE, hanging(tmp_path, text, 1.5), "sleep"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 1
    assert "slow 0.0000" in done.stderr
    assert "error: no progress for 0.025 minutes (guard.hang_minutes). Silent: process 0" in done.stderr
    assert "in stand_still" in done.stderr
    assert "no progress" in record_of(tmp_path / "run")["error"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sleep", "stop"])
def test_all_processes_end_and_name_the_silent_one(tmp_path, text, how, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")
    done = launch("cpu_ddp", "-m", MODULE, hanging(tmp_path, text, 3), how, timeout=300)
    assert done.returncode != 0
    assert "Silent: process 1, of 2. Process 0 is at:" in done.stderr
    assert ("Silent: process 1, of 2. Process 1 is at:" in done.stderr) == (how == "sleep")
    assert record_of(tmp_path / "run")["status"] == "failed"
    assert not any(psutil.pid_exists(int(path.suffix[1:])) for path in tmp_path.glob("pid.*"))


if __name__ == "__main__":
    Path(sys.argv[1]).with_name(f"pid.{os.getpid()}").touch()
    train(sys.argv[1], objective=Freezing(sys.argv[2]), evals={"slow": slow_evaluation})
