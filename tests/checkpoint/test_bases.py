"""A run or a checkpoint as `model.pretrained`, while that run trains on."""

import shutil

import pytest
import torch

from samestep import InputError, export, plan, train
from tests.tiny import assert_same_run, tiny_recipe, weights_of


@pytest.fixture
def parent(tmp_path, text, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    return tiny_recipe(tmp_path / "parent", text, train__steps=2, checkpoint__every=1, checkpoint__keep=1)


def tuning(run, base, text):
    keys = {"tokenizer": None, "tuning__method": "lora", "train__steps": 2}
    return tiny_recipe(run, text, model__pretrained=base, **keys)


@pytest.mark.parametrize(
    ("name", "stop"), [("parent", 1), ("parent/checkpoints/step-00000001", 1), ("parent", None)]
)
def test_the_tuned_run_keeps_the_weights_that_it_began_from(tmp_path, text, parent, name, stop):
    train(parent, {"train.stop_at_step": stop})
    train(tuning(tmp_path / "expected", export(tmp_path / name, tmp_path / "copy"), text))
    train(recipe := tuning(tmp_path / "run", tmp_path / name, text), {"train.stop_at_step": 1})

    train(parent, {"train.steps": 4})
    assert not (tmp_path / "parent/checkpoints/step-00000001").exists()
    train(recipe)
    export(tmp_path / "run", tmp_path / "out/model")
    assert_same_run(tmp_path / "run", tmp_path / "expected", tolerance=0)
    torch.testing.assert_close(weights_of(tmp_path / "out"), weights_of(tmp_path / "run"), rtol=0, atol=0)


def test_without_the_cache_they_are_made_again_or_missed(tmp_path, text, parent):
    train(parent, {"train.stop_at_step": 1})
    plan(recipe := tuning(tmp_path / "run", tmp_path / "parent", text))
    assert not (tmp_path / "run").exists()
    train(recipe, {"train.stop_at_step": 1})

    train(parent, {"checkpoint.keep": 2})
    shutil.rmtree(tmp_path / "cache")
    assert train(recipe).status == "finished"

    shutil.rmtree(tmp_path / "cache")
    shutil.rmtree(tmp_path / "parent/checkpoints/step-00000001")
    with pytest.raises(InputError, match="not the weights that the run began from"):
        train(recipe, {"train.steps": 3})
    with pytest.raises(InputError, match="--base"):
        export(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("stop", [1, None])
def test_a_new_disk_finds_them_through_the_mirror(tmp_path, text, parent, stop):
    train(parent, {"train.stop_at_step": stop})
    train(tuning(tmp_path / "expected", export(tmp_path / "parent", tmp_path / "copy"), text))
    mirrored = {"checkpoint.mirror": str(tmp_path / "mirror")}
    train(recipe := tuning(tmp_path / "run", tmp_path / "parent", text), mirrored | {"train.stop_at_step": 1})

    train(parent, {"train.steps": 3, "checkpoint.keep": 3})
    for lost in ("run", "cache"):
        shutil.rmtree(tmp_path / lost)
    train(recipe, mirrored)
    assert_same_run(tmp_path / "run", tmp_path / "expected", tolerance=0)
