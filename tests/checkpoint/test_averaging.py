import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from samestep import InputError, export, train
from samestep.cli import main
from tests.model.stock import saved_model
from tests.tiny import tiny_recipe

EVERY_STEP = {"checkpoint__every": 1, "checkpoint__keep": 4, "optim__lr": 0.05}


def weights(run, out, **options):
    return load_file(export(run, run.parent / out, **options) / "model.safetensors")


def mean_of(run, *steps):
    models = [weights(run, f"{steps}-{step}", step=step) for step in steps]
    return {name: torch.stack([model[name] for model in models]).mean(0) for name in models[0]}


def test_the_mean_is_of_the_last_whole_checkpoints(tmp_path, text, capfd):
    mirror = str(tmp_path / "mirror")
    train(tiny_recipe(run := tmp_path / "run", text, **EVERY_STEP, checkpoint__mirror=mirror))
    assert main(["export", str(run), "--out", str(tmp_path / "last"), "--average", "3"]) == 0
    torch.testing.assert_close(load_file(tmp_path / "last/model.safetensors"), mean_of(run, 2, 3, 4))
    assert "steps 2, 3, 4" in capfd.readouterr().err

    next(run.glob("checkpoints/step-00000002/*.safetensors")).write_bytes(b"")
    torch.testing.assert_close(weights(run, "earlier", average=2, step=3), mean_of(run, 1, 3))
    with pytest.raises(InputError, match=r"4 checkpoints are needed.* kept 3 whole \(steps 1, 3, 4\)"):
        export(run, tmp_path / "out", average=4)
    with pytest.raises(InputError, match="is one checkpoint"):
        export(run / "checkpoints/step-00000004", tmp_path / "out", average=2)
    with pytest.raises(InputError, match="1 or more, not 0"):
        export(run, tmp_path / "out", average=0)
    assert not (tmp_path / "out").exists()

    for step in (2, 3):  # as on a new disk
        shutil.rmtree(run / f"checkpoints/step-0000000{step}")
    torch.testing.assert_close(
        weights(run, "fetched", average=3), load_file(tmp_path / "last/model.safetensors"), rtol=0, atol=0
    )


def test_under_lora_it_is_the_mean_of_the_merged_weights_and_the_adapter_gives_it(tmp_path, text):
    base = saved_model(tmp_path / "base", "llama", num_hidden_layers=1)
    keys = {"model__pretrained": tmp_path / "base", "tuning__method": "lora"}
    train(tiny_recipe(run := tmp_path / "run", text, **EVERY_STEP, **keys))

    found = weights(run, "mean", average=3)
    torch.testing.assert_close(found, mean_of(run, 2, 3, 4))
    assert torch.equal(found["lm_head.weight"], base.lm_head.weight)
    merged = PeftModel.from_pretrained(base, tmp_path / "mean/adapter").merge_and_unload()
    torch.testing.assert_close(
        merged.state_dict(), AutoModelForCausalLM.from_pretrained(tmp_path / "mean").state_dict()
    )
