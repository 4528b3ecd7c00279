"""Each private name that samestep uses still does what it is used for."""

import inspect
import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import GenerationConfig, LlamaForCausalLM, PreTrainedModel

import samestep
from samestep.model import transformers_internals as internals
from samestep.model.pretrained import StoredTensor, converted
from tests.model.stock import saved_model, stock_model

PRIVATE = re.compile(
    r"core_model_loading|conversion_mapping|dynamic_module_utils|transformers\.(integrations\.sdpa|models\.)"
    r"|\._(attn_impl|supports_|init_weights|keep_in_fp32|from_config|from_model_config)|\.lora_[AB]\b"
)


def test_no_other_file_names_them():
    package = Path(samestep.__file__).parent
    users = {path.name for path in package.rglob("*.py") if PRIVATE.search(path.read_text())}
    assert users == {"transformers_internals.py"}


def test_a_models_private_parts():
    model = internals.from_config(LlamaForCausalLM, stock_model("llama", tie_word_embeddings=True).config)
    assert internals.declared_ties(model) == {"lm_head.weight": "model.embed_tokens.weight"}
    assert internals.takes_any_attention(model)
    assert internals.attention_of(model) == "sdpa"
    internals.set_attention(model, "eager")
    assert model(torch.ones(1, 2, dtype=torch.int64), output_attentions=True).attentions[0].ndim == 4

    layer = torch.nn.Linear(4, 4)
    internals.apply_init_rules(model, layer)
    assert not layer.bias.any()
    assert f"self.{internals.INITIALISING}()" in inspect.getsource(PreTrainedModel.init_weights)


def test_what_stays_in_fp32():
    from transformers import DeepseekV3ForCausalLM, GptOssForCausalLM

    assert "e_score_correction_bias" in internals.kept_in_fp32(DeepseekV3ForCausalLM, torch.bfloat16)
    assert not internals.kept_in_fp32(GptOssForCausalLM, torch.bfloat16)
    assert internals.kept_in_fp32(GptOssForCausalLM, torch.float16)


def test_generation_settings_stand_alone():
    settings = GenerationConfig.from_model_config(stock_model("llama").config)
    assert settings.to_dict()["_from_model_config"]
    internals.stand_alone(settings)
    assert not settings.to_dict()["_from_model_config"]


def test_experts_are_converted_both_ways(tmp_path):
    model = saved_model(tmp_path, "mixtral", num_hidden_layers=1)
    saved = load_file(tmp_path / "model.safetensors")
    found = converted({key: StoredTensor(tuple(t.shape), t.clone) for key, t in saved.items()}, model)
    torch.testing.assert_close({name: stored.read() for name, stored in found.items()}, model.state_dict())
    torch.testing.assert_close(internals.revert_weight_conversion(model, model.state_dict()), saved)


def test_pefts_names():
    model, name = stock_model("llama", num_hidden_layers=1), "model.layers.0.mlp.up_proj.weight"
    before = set(model.state_dict())
    tuned = get_peft_model(model, LoraConfig(r=3, target_modules=["up_proj"]))
    down, up = internals.adapter_names(name)

    assert {key for key in model.state_dict() if internals.is_adapter(key)} == {down, up}
    assert internals.is_adapter_input(down)
    assert len(model.get_parameter(down)) == 3
    assert {internals.without_adapters(key) for key in model.state_dict()} == before | {down, up}
    assert set(get_peft_model_state_dict(tuned)) == set(map(internals.adapter_file_key, (down, up)))
