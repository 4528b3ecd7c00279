"""Rates that carry over from a narrow model to a wide one."""

import math

import pytest

from benchmarks.width_transfer import search
from samestep import InputError, plan, train
from samestep.optim.groups import parameter_groups
from tests.model.stock import stock_model
from tests.plain import assert_plain
from tests.tiny import tiny_recipe


def test_three_times_the_width_takes_a_third_of_the_rate_for_matrices_and_the_head(tmp_path, text):
    groups = [{"match": "lm_head", "lr": 0.03}]
    recipe = tiny_recipe(
        tmp_path / "run", text, "llama", optim__base_width=8, optim__groups=groups, train__steps=2
    )

    def settings_of(name):
        if "lm_head" in name:
            return {"lr": 0.01, "weight_decay": 0.9}
        return {"lr": 1e-3, "weight_decay": 0.9} if "_proj" in name else {}

    assert_plain(train(recipe).run_dir, recipe, tmp_path, settings_of=settings_of)


@pytest.mark.parametrize(("experts", "rate"), [(True, 0.02), (False, 1.5e-3)])
def test_muons_rate_stays_as_it_is(text, experts, rate):
    model = stock_model("mixtral")
    keys = {"optim__base_width": model.config.hidden_size // 2, "optim__muon__experts": experts}
    groups = parameter_groups(model, tiny_recipe("unused", text, **keys).optim, muon=True)

    rates = {name.removeprefix("model.layers.0."): group.lr for group in groups for name in group.names}
    assert rates["self_attn.q_proj.weight"] == 0.02
    assert rates["mlp.experts.down_proj"] == rate
    assert rates["lm_head.weight"] == rates["mlp.gate.weight"] == 1.5e-3
    assert rates["model.embed_tokens.weight"] == rates["input_layernorm.weight"] == 3e-3


def test_a_tied_head_is_refused(text):
    with pytest.raises(InputError, match=r"optim\.base_width: .*tie_word_embeddings=false"):
        plan(tiny_recipe("unused", text, optim__base_width=8))


def test_a_frozen_head_is_refused(text):
    model = stock_model("llama").requires_grad_(False)
    with pytest.raises(InputError, match=r"optim\.base_width: is for runs that train the whole model"):
        parameter_groups(model, tiny_recipe("unused", text, optim__base_width=8).optim, muon=False)


@pytest.mark.parametrize("best", [1 / 8, 1, 16])
def test_the_benchmarks_search_passes_the_best_rate_on_both_sides(best):
    losses = search(lambda rate: abs(math.log2(rate / best)), 1)
    assert {best / 2, best, best * 2} <= set(losses)
