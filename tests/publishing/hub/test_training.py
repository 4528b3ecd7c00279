import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from samestep.checkpoint.run_folder import open_run
from samestep.cli import main
from samestep.errors import InputError
from samestep.training.trainer import train

TEXT = "the quick brown fox jumps over the lazy dog\n"


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "train.txt").write_text(TEXT * 20)
    (tmp_path / "val.txt").write_text(TEXT)
    return {
        "run_dir": str(tmp_path / "run"),
        "tokenizer": "chars",
        "model": {"config": {"n_layer": 1, "n_head": 2, "n_embd": 16}},
        "data": {"train": [str(tmp_path / "train.txt")], "val": [str(tmp_path / "val.txt")], "seq_len": 32},
        "train": {"steps": 4, "batch_tokens": 64, "device": "cpu", "compile": False},
        "optim": {"lr": 1e-2},
        "eval": {"every": 2},
        "checkpoint": {"every": 2, "keep": 1},
        "hub": {"repo_id": "me/tiny", "keep": 1},
    }


def validation_loss(folder):
    ids = AutoTokenizer.from_pretrained(folder)(TEXT[:33], return_tensors="pt").input_ids
    logits = AutoModelForCausalLM.from_pretrained(folder)(ids[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits[0], ids[0, 1:]).item()


def test_each_revision_scores_what_the_run_logged_and_a_failed_one_is_pushed_later(
    hub, recipe, tmp_path, capsys
):
    hub.fail("/commit/step-00000002", 503, times=1)
    hub.fail("/commit/step-00000004", 429, headers={"Retry-After": 3600})
    train(recipe)

    run = open_run(recipe["run_dir"])
    assert run.record()["status"] == "finished"
    assert f"samestep push {run.path} me/tiny --step 4" in capsys.readouterr().err
    hub.recover()
    assert main(["push", str(run.path), "me/tiny", "--step", "4"]) == 0

    logged = {line["step"]: line.get("val_loss") for line in run.metrics()}
    for branch, step in [("step-00000002", 2), ("step-00000004", 4), ("main", 4)]:
        arrived = hub.download("me/tiny", branch, tmp_path / branch)
        assert validation_loss(arrived) == pytest.approx(logged[step], abs=1e-5)
        assert f"{logged[step]:.4f}" in (arrived / "README.md").read_text(encoding="utf-8")
        assert (arrived / "loss.png").is_file()

    assert hub.repos["me/tiny"].private
    assert not list(run.path.glob(".upload*"))
    for private in (tmp_path.name, "exp_avg", "hf_write"):
        assert private.encode() not in hub.everything_received()


def test_a_bad_token_is_found_before_the_first_step(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_" + "wrong" * 7)
    with pytest.raises(InputError, match="401"):
        train(recipe)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
