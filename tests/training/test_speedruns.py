"""The recipes that are held to another program's loss, within its size and a share of its tokens."""

import statistics

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from samestep import load_recipe, train
from tests.tiny import weights_of


def meta_model(recipe, vocabulary):
    keys = {key: value for key, value in recipe.model.config.items() if key != "rope_theta"}
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(recipe.model.arch, vocab_size=vocabulary, **keys)
        )


def test_speedrun_124m_multiplies_by_as_many_parameters_as_gpt2():
    recipe = load_recipe("speedrun-124m")
    assert meta_model(recipe, 50257).num_parameters(exclude_embeddings=True) == pytest.approx(124e6, rel=0.01)
    assert 1.499e9 < recipe.train.steps * recipe.train.batch_tokens <= 1.5e9


def test_speedrun_char_trains_within_nanogpts_size(tmp_path, text):
    train("speedrun-char", {"run_dir": tmp_path, "data.train": text, "train.steps": 1, "samples.prompts": []})
    assert sum(weight.numel() for weight in weights_of(tmp_path).values()) < 830_000


@pytest.mark.slow
def test_speedrun_char_passes_nanogpts_loss_on_a_tenth_of_its_tokens(tmp_path, samples):
    keys = {"data.train": samples / "tinyshakespeare.txt", "samples.prompts": []}
    ends = [
        train("speedrun-char", keys | {"run_dir": tmp_path / str(n), "seed": n}).metrics for n in (1, 2, 3)
    ]
    assert {end["tokens"] for end in ends} == {153_600}
    assert statistics.mean(end["val_loss"] for end in ends) < 1.898
