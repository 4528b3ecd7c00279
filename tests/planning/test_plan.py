import json

import pytest
from transformers import LlamaConfig

from samestep import InputError, plan, train
from samestep.cli import main
from tests.launching import recipe_file
from tests.tiny import curve, tiny_recipe

GIB = 1 << 30
# Transformers' default Llama has 7B parameters, and its default GPT-NeoX 20B.
LARGE = {
    "model__config": {},
    "data__seq_len": 1024,
    "train__batch_tokens": 1 << 20,
    "train__micro_batch_size": "auto",
}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def test_steps_epochs_and_disk_are_those_of_the_run(tmp_path, text, capsys):
    recipe = tiny_recipe(tmp_path / "run", text, train__epochs=0.1, model__config__n_embd=96)
    assert main(["plan", str(recipe_file(recipe, tmp_path / "recipe.yaml")), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert not (tmp_path / "run").exists()

    assert planned["steps"] == train(recipe).step
    assert planned["epochs"] == curve(tmp_path / "run", "epoch")[-1]
    assert planned["disk"]["checkpoint"] == pytest.approx(size_of(tmp_path / "run/checkpoints"), rel=0.02)
    assert planned["disk"]["model"] == pytest.approx(size_of(tmp_path / "run/model"), rel=0.02)


def test_a_7b_model_is_planned_without_its_weights_and_fits_only_when_sharded(tmp_path, text):
    recipe = tiny_recipe(tmp_path, text, "llama", eval__tokens=0, **LARGE)
    plans = {name: plan(recipe, layout=name) for name in ("8gpu", "8gpu_zero1", "8gpu_zero2", "8gpu_zero3")}
    count = plans["8gpu"].parameters

    assert 6.4e9 < count < 6.8e9
    assert plans["8gpu"].memory["optimizer"] == 8 * count
    assert plans["8gpu_zero1"].memory["optimizer"] == count
    assert [found.fits for found in plans.values()] == [False, True, True, True]
    assert plans["8gpu_zero3"].micro_batch_size > plans["8gpu_zero1"].micro_batch_size
    assert (
        plan(recipe, layout="fsdp", gpus=8, gpu_memory=40).micro_batch_size
        < plans["8gpu_zero3"].micro_batch_size
    )


def test_a_20b_pipeline_holds_its_share_of_the_frozen_weights_in_half_precision(tmp_path, text):
    recipe = tiny_recipe(tmp_path, text, "gpt_neox", eval__tokens=0, tuning__method="bias", **LARGE)
    found = plan(recipe, ["parallel.pipeline_stages=4"])
    assert (found.layout, found.processes) == ("pipeline", 4)
    assert found.memory["weights"] == pytest.approx(2 * found.parameters / 4, rel=0.1)


def test_an_unknown_layout_is_refused(tmp_path, text):
    with pytest.raises(InputError, match="Did you mean zero"):
        plan(tiny_recipe(tmp_path, text), layout="zero")


def test_a_plan_for_gpus_elsewhere_counts_on_their_compiler(text):
    keys = {"tokenizer": "bytes", "data.train": str(text), "eval.hellaswag": False}
    auto, compiled = (plan("gpt2-124m", keys | {"train.compile": given}, gpus=8) for given in ("auto", True))
    assert auto.memory == compiled.memory
    assert "compiled" in dict(auto.summary)["layout"]


def test_layers_dropped_at_random_are_refused_where_they_are_sharded(tmp_path, text):
    sizes = {"hidden_size": 24, "ffn_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 3}
    recipe = tiny_recipe(tmp_path, text, "llama", model={"arch": "opt", "config": sizes | {"layerdrop": 0.1}})
    assert plan(recipe, layout="ddp", gpus=2).layout == "ddp"
    for layout in ("fsdp", "zero2"):
        with pytest.raises(InputError, match=rf"model\.config\.layerdrop: .* {layout} cannot"):
            plan(recipe, layout=layout, gpus=2)


def test_a_fork_and_a_mirror_that_training_would_refuse(tmp_path, text, capfd):
    recipe = tiny_recipe(tmp_path / "parent", text, checkpoint__mirror=str(tmp_path / "mirror"))
    train(recipe, {"train.stop_at_step": 2})
    fork = {"run_dir": str(tmp_path / "fork"), "fork.run": recipe.run_dir, "checkpoint.mirror": None}
    assert plan(recipe, fork | {"optim.lr": 0.1, "train.steps": 9}).steps == 9

    for key, value in [
        ("seed", 5),
        ("train.steps", 1),
        ("checkpoint.mirror", recipe.checkpoint.mirror),
        ("checkpoint.mirror", str(tmp_path / "fork/mirror")),
    ]:
        with pytest.raises(InputError, match=f"^{key}: "):
            plan(recipe, fork | {key: value})

    plan(recipe, fork | {"fork.step": 3})
    assert "holds no checkpoint at step 3" in capfd.readouterr().err
    assert not (tmp_path / "fork").exists()


def test_it_names_the_least_change_that_makes_a_run_fit(tmp_path, text):
    """The base model is only a config, since a plan reads no weights."""
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 4, "vocab_size": 257}
    LlamaConfig(**sizes).save_pretrained(tmp_path / "base")
    recipe = tiny_recipe(
        tmp_path / "run", text, model__pretrained=tmp_path / "base", train__micro_batch_size="auto"
    )
    recompute, lora = "train.activation_checkpointing=true", "tuning.method=lora"

    for gib, changes in [
        (14, [recompute, "optim.name=adamw_8bit"]),
        (2.1, [recompute, lora, "tuning.quantize=nf4"]),
    ]:
        found = plan(recipe, gpus=1, gpu_memory=gib)
        assert (found.fits, found.to_fit) == (False, changes)
        assert f"it would with {' '.join(changes)}" in str(found)
    quantized = plan(recipe, changes, gpus=1, gpu_memory=gib)
    assert quantized.fits
    assert quantized.memory["weights"] == pytest.approx(found.parameters * 4.5 / 8, rel=0.1)
