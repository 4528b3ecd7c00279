"""The warm-up as a share of the run, early stopping, and the best checkpoint as the model."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainingArguments

from samestep import InputError, export, load_recipe, train
from samestep.checkpoint.run_folder import RunFolder
from samestep.publishing.card import write_card
from tests.tiny import curve, record_of, tiny_recipe, weights_of


@pytest.mark.parametrize(("ratio", "steps"), [(0.03, 250), (0.1, 31), (0.5, 4), (0, 9)])
def test_a_ratio_gives_the_warm_up_of_the_trainer(ratio, steps):
    theirs = TrainingArguments.get_warmup_steps(type("Arguments", (), {"warmup_steps": ratio}), steps)
    assert load_recipe({"schedule": {"warmup_ratio": ratio}}).schedule.warmup(steps) == theirs


def test_one_way_to_give_the_warm_up_replaces_the_other():
    by_ratio = load_recipe("llama-instruct", ["schedule.warmup_ratio=0.5"])
    assert by_ratio.schedule.warmup(100) == 50
    assert load_recipe(by_ratio, ["schedule.warmup_steps=0"]).schedule.warmup(100) == 0
    assert (
        load_recipe({"extends": "llama-instruct", "schedule": {"warmup_ratio": 0.5}}).schedule.warmup(8) == 4
    )
    with pytest.raises(InputError, match="both warmup_steps and warmup_ratio"):
        load_recipe({"schedule": {"warmup_ratio": 0.1, "warmup_steps": 3}})


@pytest.fixture
def overfitting(tmp_path):
    """Its validation loss falls while the model learns which letters occur, and rises with their order."""
    (tmp_path / "train.txt").write_text("abcd" * 100)
    (tmp_path / "val.txt").write_text("dcba" * 20)
    return tiny_recipe(
        tmp_path / "run",
        tmp_path / "train.txt",
        model__config__n_layer=1,
        data__val=tmp_path / "val.txt",
        train={"steps": 200, "early_stopping": 2, "micro_batch_size": 7},
        optim__lr=0.05,
        schedule={"name": "constant", "warmup_ratio": 0.01},
        eval__every=2,
        checkpoint={"export": "best", "keep": 1},
    )


def test_a_run_ends_when_its_validation_loss_stalls_and_gives_its_best_model(overfitting, tmp_path):
    run = tmp_path / "run"
    assert train(overfitting, {"train.stop_at_step": 5}).status == "stopped"
    result = train(overfitting)

    losses = curve(run, "val_loss")
    best = 2 * losses.index(min(losses))
    assert curve(run, "lr")[:3] == [0, 0.025, 0.05]
    assert (result.status, result.step, record_of(run)["model_step"]) == ("finished", best + 4, best)
    assert 0 < best < 100

    train(overfitting, {"run_dir": tmp_path / "short", "train.stop_at_step": best})
    expected = load_file(export(tmp_path / "short", tmp_path / "expected") / "model.safetensors")
    torch.testing.assert_close(weights_of(run), expected, rtol=0, atol=0)
    for step in ("best", None):
        asked = load_file(export(run, tmp_path / str(step), step=step) / "model.safetensors")
        torch.testing.assert_close(asked, expected, rtol=0, atol=0)

    write_card(RunFolder(run), tmp_path / "card")
    assert f"{best} of 200 planned" in (tmp_path / "card/README.md").read_text()

    fork = {"run_dir": tmp_path / "fork", "fork.run": run, "optim.lr": 0.01}
    assert train(overfitting, fork).step >= best + 8  # with a patience of its own
    assert train(overfitting).step == best + 4
    assert train(overfitting, {"train.early_stopping": 3}).step >= best + 6


@pytest.mark.parametrize("keys", [{"eval.every": 0}, {"eval.tokens": 0}])
def test_without_validation_there_is_nothing_to_stop_by(overfitting, keys):
    with pytest.raises(InputError, match=r"train\.early_stopping: needs a validation loss"):
        train(overfitting, keys)
