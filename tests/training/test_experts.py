"""The experts' load and the routing bias, beside a plain loop over the stock model."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from samestep import InputError, export, plan, train
from samestep.checkpoint.reading import index_checksum
from samestep.model.language_model import LanguageModel
from tests.model.stock import DEEPSEEK, ChosenExperts, saved_model
from tests.plain import cross_entropy, examples_of, plain_steps
from tests.tiny import curve, metrics_of, record_of, tiny_recipe, weights_of

RATE = 0.02  # large enough to change the next step's choices
BALANCED = {"optim.routing_bias_rate": RATE}
FROM_SCRATCH = {"model": {"arch": "deepseek_v3", "config": DEEPSEEK}}


def tuning(folder, data, arch="deepseek_v3", config=DEEPSEEK, **keys):
    saved_model(folder / "base", arch, **config)
    sizes = {"train__steps": 3, "train__batch_tokens": 3 * (96 if data.suffix == ".jsonl" else 16)}
    return tiny_recipe(folder / "run", data, model__pretrained=str(folder / "base"), **sizes | keys)


def biases_in(tensors):
    found = {name: tensor for name, tensor in tensors.items() if name.endswith("e_score_correction_bias")}
    assert found
    return found


def exported_biases(run, out, **choice):
    return biases_in(AutoModelForCausalLM.from_pretrained(export(run, out, **choice)).state_dict())


def assert_plain(folder, recipe, layers, rate=RATE):
    """The paper's rule on the stock model, which runs each example alone and so sees no padding."""
    model, loads = AutoModelForCausalLM.from_pretrained(folder / "base").train(), []

    def counted_loss(model, rows):
        with ChosenExperts(12) as chosen, torch.no_grad():
            for inputs, targets in (example for row in rows for example in examples_of(row)):
                if (targets >= 0).any():
                    model(inputs[None], use_cache=False)
        loads.append(torch.stack(chosen.counts).view(-1, len(layers), 12).sum(0).float())
        return cross_entropy(model, rows)

    def move_biases(*_):
        for bias, load in zip(biases_in(model.state_dict()).values(), loads[-1], strict=True):
            bias += rate * (load.mean() - load).sign()

    def optimizer(groups):
        adamw = torch.optim.AdamW(groups, betas=recipe.optim.betas, eps=recipe.optim.eps)
        if rate:
            adamw.register_step_post_hook(move_biases)
        return adamw

    run, losses = folder / "run", plain_steps(model, recipe, counted_loss, optimizer)["loss"]
    assert curve(run, "loss") == pytest.approx(losses, rel=1e-4)
    for layer, load in zip(layers, torch.stack(loads, 1), strict=True):
        assert curve(run, f"expert_load/{layer}") == pytest.approx((load.amax(1) / load.mean(1)).tolist())
        assert curve(run, f"idle_experts/{layer}") == pytest.approx((load == 0).float().mean(1).tolist())
    found = AutoModelForCausalLM.from_pretrained(run / "model").state_dict()
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=1e-4)


def test_packed_rows_that_recompute_and_resume_take_the_plain_steps(tmp_path, replies):
    recipe = tuning(tmp_path, replies, train__activation_checkpointing=True, eval__every=1)
    train(recipe, BALANCED | {"train.stop_at_step": 1})
    train(recipe, BALANCED)
    assert_plain(tmp_path, recipe, [1, 2])


def test_examples_that_run_by_themselves_count_no_padding(tmp_path, replies):
    config = {"num_hidden_layers": 2, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]}
    config |= {"initializer_range": 0.2, "use_expert_bias": False}
    recipe = tuning(
        tmp_path, replies, "lfm2_moe", config, train__steps=1, train__activation_checkpointing=True
    )
    train(recipe)
    assert "each runs by itself" in str(plan(recipe))
    assert_plain(tmp_path, recipe, [1], rate=0)


def test_a_bias_that_is_a_frozen_parameter_moves_too(tmp_path, text):
    config = {"num_hidden_layers": 2, "moe_num_experts": 12, "moe_k": 2, "router_aux_loss_coef": 0.0}
    recipe = tuning(tmp_path, text, "ernie4_5_moe", config | {"initializer_range": 0.2})
    train(recipe, BALANCED)
    assert_plain(tmp_path, recipe, [1])


def test_a_step_that_is_taken_again_is_counted_once(tmp_path, text, monkeypatch):
    forward = LanguageModel.forward

    def fits_one_row(self, batch, *rest):
        answer = forward(self, batch, *rest)
        if self.training and len(batch.input_ids) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return answer

    monkeypatch.setattr(LanguageModel, "forward", fits_one_row)
    recipe = tuning(tmp_path, text, train__steps=1, train__micro_batch_size="auto")
    train(recipe, BALANCED)
    assert record_of(tmp_path / "run")["micro_batch_size"] == 1
    assert_plain(tmp_path, recipe, [1, 2])


def test_a_skipped_step_leaves_the_bias_alone(tmp_path, text):
    keys = {"optim": {"lr": 1e20, "weight_decay": 0}, "train__stop_at_step": 2, "eval__tokens": 0}
    train(tiny_recipe(tmp_path / "run", text, **FROM_SCRATCH | keys), BALANCED)
    assert [line.get("skipped") for line in metrics_of(tmp_path / "run")] == [None, None, True]
    for bias in exported_biases(tmp_path / "run", tmp_path / "out").values():
        assert set(bias.abs().tolist()) - {0} == {torch.tensor(RATE).item()}


def test_the_bias_is_state_from_the_first_checkpoint_that_has_it(tmp_path, text):
    recipe, run = tuning(tmp_path, text, checkpoint={"every": 1, "keep": 0}), tmp_path / "run"
    train(recipe, {"train.stop_at_step": 1})
    index = json.loads((file := run / "checkpoints/step-00000001/index.json").read_text())
    del index["buffers"]
    file.write_text(json.dumps(index | {"xxh3": index_checksum(index)}))

    train(recipe, BALANCED | {"train.stop_at_step": 2})
    train(recipe)

    base = biases_in(AutoModelForCausalLM.from_pretrained(tmp_path / "base").state_dict())
    moved, mean = (
        exported_biases(run, tmp_path / "2", step=2),
        exported_biases(run, tmp_path / "mean", average=3),
    )
    torch.testing.assert_close(biases_in(weights_of(run)), moved, rtol=0, atol=0)
    for name, bias in moved.items():
        assert (bias - base[name]).abs().max() == pytest.approx(RATE, rel=1e-4)
        torch.testing.assert_close(mean[name], (base[name] + 2 * bias) / 3)


def test_from_scratch_a_bias_that_will_not_move_gets_a_note(text):
    recipe = tiny_recipe("unused", text, **FROM_SCRATCH)
    assert "set optim.routing_bias_rate" in str(plan(recipe))
    assert "moves the routing bias by 0.02" in str(plan(recipe, BALANCED))


def test_the_key_is_refused_where_it_could_not_work(tmp_path, text):
    with pytest.raises(InputError, match=r"optim\.routing_bias_rate: this mixtral has no routing bias"):
        train(tuning(tmp_path / "mixtral", text, "mixtral", {"num_hidden_layers": 1}), BALANCED)
    with pytest.raises(InputError, match=r"optim\.routing_bias_rate: a LoRA adapter"):
        train(tuning(tmp_path, text, tuning={"method": "lora"}), BALANCED)
    assert not (tmp_path / "run").exists()
