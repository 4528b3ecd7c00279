import os
import uuid

import pytest
from accelerate import PartialState

from samestep.checkpoint.run_folder import RunFolder, append_line, cut_after
from samestep.config import load_recipe
from samestep.files import write_json
from samestep.training.trackers import Trackers


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Accelerate's state as in a run, and a W&B client that sees none of the developer's settings."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "home" / "config"))
    monkeypatch.setenv("NETRC", str(tmp_path / "home" / ".netrc"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)

    monkeypatch.setattr(PartialState, "_shared_state", {})
    PartialState(cpu=True)


class Run:
    """Writes a run folder and calls its trackers, in the order of the training loop."""

    def __init__(self, path):
        path.mkdir()
        self.folder = RunFolder(path)
        self.id = uuid.uuid4().hex[:12]

    def start(self, *overrides, resume_at=-1):
        self.recipe = load_recipe({"run_dir": str(self.folder.path)}, overrides)
        facts = {"run_id": self.id, "layout": "ddp", "processes": 2, "parameters": 1234, "steps": 9}
        write_json(self.folder.record_file, {"format_version": 1, **facts})
        cut_after(self.folder.metrics_file, resume_at)
        cut_after(self.folder.samples_file, resume_at)
        return Trackers(self.recipe, self.folder)

    def train(self, trackers, steps, loss=4.0):
        for step in steps:
            line = {"step": step, "tokens": 64 * step}
            if step:
                line |= {"loss": loss - step / 8, "lr": 0.5, "tokens_per_s_per_device": 100.0}
            if step % 3 == 0:
                line["val_loss"] = 5 - step / 8
            if step % 3 == 0 and step:
                sample = {"step": step, "prompt": "ROMEO:", "reply": f"é *{step}*"}
                append_line(self.folder.samples_file, sample)
                trackers.log_samples(step, [(sample["prompt"], sample["reply"])])
            append_line(self.folder.metrics_file, line)
            trackers.log(line)

    def session(self, steps, *overrides, loss=4.0):
        trackers = self.start(*overrides, resume_at=steps[0] - 1)
        self.train(trackers, steps, loss)
        trackers.close()


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "my run")
