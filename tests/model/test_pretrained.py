"""A pretrained model is read as stock `from_pretrained` reads it, but never whole."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, conversion_mapping

from samestep import InputError
from samestep.model import pretrained
from samestep.model.anatomy import stored_tensors
from samestep.parallel.launch import read_launch
from samestep.training.job import open_job
from tests.model.stock import saved_model, stock_model
from tests.tiny import tiny_recipe


@pytest.fixture
def opened(text):
    def open_spec(folder, **config):
        recipe = tiny_recipe("unused", text, model__pretrained=folder, model__config=config)
        spec = open_job(recipe, read_launch(recipe)).spec
        spec.open_weights()
        return spec

    return open_spec


@pytest.fixture
def keys_read(monkeypatch):
    """Reading the whole model fails."""
    keys, read = [], pretrained._read
    monkeypatch.setattr(pretrained, "_read", lambda path, key: keys.append(key) or read(path, key))
    monkeypatch.delattr(pretrained, "whole_model")
    return keys


def assert_stock(spec, folder):
    expected = stored_tensors(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    torch.testing.assert_close({name: spec.initial(name) for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("arch", ["mixtral", "qwen2_moe", "glm4_moe", "gpt_neox", "gpt2"])
def test_each_tensor_is_the_stock_one(tmp_path, opened, keys_read, arch):
    stock_model(arch).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert_stock(opened(tmp_path), tmp_path)


def test_weights_saved_without_their_head_and_prefix_are_found(tmp_path, opened, keys_read):
    stock_model("gpt2").base_model.save_pretrained(tmp_path)
    assert_stock(opened(tmp_path), tmp_path)


def test_fused_experts_read_just_their_own_tensors(tmp_path, opened, keys_read):
    saved_model(tmp_path, "mixtral")
    spec = opened(tmp_path)
    assert keys_read == []

    spec.initial("model.layers.2.mlp.experts.down_proj")
    assert keys_read == [f"model.layers.2.block_sparse_moe.experts.{n}.w2.weight" for n in range(12)]


def test_without_transformers_rules_the_model_is_read_whole(tmp_path, opened, monkeypatch):
    saved_model(tmp_path, "mixtral")
    with monkeypatch.context() as another_version:
        another_version.delattr(conversion_mapping, "get_model_conversion_mapping")
        spec = opened(tmp_path)
    assert_stock(spec, tmp_path)


@pytest.mark.parametrize("lost", ["experts.3.w1", "experts.3.w2", "experts.3.", "layers.3."])
def test_a_lost_expert_is_refused(tmp_path, opened, lost):
    saved_model(tmp_path, "mixtral")
    file = tmp_path / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if lost not in name}, file)
    with pytest.raises(InputError, match=r"model\.pretrained: "):
        opened(tmp_path)


def test_each_file_of_an_index_is_looked_up_once(tmp_path, opened, monkeypatch):
    stock_model("mixtral").save_pretrained(tmp_path, max_shard_size="200KB")
    asked, find = [], pretrained.cached_file
    monkeypatch.setattr(
        pretrained, "cached_file", lambda place, name, **keys: asked.append(name) or find(place, name, **keys)
    )
    opened(tmp_path)
    assert len(asked) == len(set(asked)) > 3


@pytest.mark.parametrize("content", ['{"weight_map": {"a"', "{}", "[]"])
def test_a_damaged_index_is_refused(tmp_path, opened, content):
    stock_model("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    (tmp_path / "model.safetensors.index.json").write_text(content)
    with pytest.raises(InputError, match=r"has a damaged model\.safetensors\.index\.json"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("arch", "config", "dropped"),
    [
        ("gpt2", {"n_layer": 1}, "transformer.h.1 to transformer.h.3"),
        ("mixtral", {"num_hidden_layers": 3}, "model.layers.3"),
        ("qwen2", {"num_hidden_layers": 2}, "model.layers.2 to model.layers.3"),  # it lists its layers' types
        ("llama", {"tie_word_embeddings": True}, "lm_head.weight"),
        ("llama", {"attention_dropout": 0.1}, None),
    ],
)
def test_what_an_override_drops_is_named(tmp_path, opened, capfd, arch, config, dropped):
    saved_model(tmp_path, arch)
    opened(tmp_path, **config)
    warnings = [
        line for line in capfd.readouterr().err.splitlines() if line.startswith("warning: model.config")
    ]
    expected = [f"warning: model.config drops {dropped}"] if dropped else []
    assert [line.partition(" from ")[0] for line in warnings] == expected
