import runpy
import sys

import pytest

from tests.launching import ROOT
from tests.tiny import curve, record_of

SHORT = ["train.steps=3", "schedule.warmup_steps=0", "eval.tokens=512", "samples.prompts=[]"]


def run(name, folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, f"run_dir={folder}", *SHORT])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_each_is_under_60_lines():
    lengths = {path.stem: len(path.read_text().splitlines()) for path in (ROOT / "examples").glob("*.py")}
    assert lengths.keys() >= {"objective", "optimizer", "sweep"}
    assert max(lengths.values()) < 60


def test_a_loss_of_ones_own(tmp_path, monkeypatch):
    run("objective.py", tmp_path, monkeypatch)
    pairs = zip(curve(tmp_path, "loss"), curve(tmp_path, "cross_entropy"), strict=True)
    assert [0 < focal < plain for focal, plain in pairs] == [True] * 3
    assert len(curve(tmp_path, "phrase_logprob")) == 2


def test_an_optimizer_from_pypi(tmp_path, monkeypatch):
    run("optimizer.py", tmp_path, monkeypatch)
    assert record_of(tmp_path)["code"]["optimizer"] == "Lion"
    assert curve(tmp_path, "val_loss")[1] < curve(tmp_path, "val_loss")[0]


def test_a_sweep(tmp_path, monkeypatch, capsys):
    run("sweep.py", tmp_path, monkeypatch)
    assert capsys.readouterr().out.count("finished at step 3") == 3
    assert sorted(curve(folder, "lr")[0] for folder in tmp_path.iterdir()) == pytest.approx(
        [1e-3, 3e-3, 1e-2]
    )
