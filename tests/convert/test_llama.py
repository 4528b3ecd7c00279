import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from samestep.data.tokenizers import load_tokenizer
from samestep.errors import InputError


def llama(folder, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=300, num_hidden_layers=2, initializer_range=0.5, **sizes, **settings)
    config.save_pretrained(folder)
    torch.manual_seed(0)
    return LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("tied", [False, True])
def test_a_llama_keeps_its_logits(convert, logits_gap, tmp_path, tied):
    model = llama(
        tmp_path, tie_word_embeddings=tied, rope_parameters={"rope_type": "default", "rope_theta": 50.0}
    )
    state = {f"module.{name}": tensor for name, tensor in model.named_parameters()}
    state["module.model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(2)
    assert logits_gap(model, convert(state, config=tmp_path / "config.json")) == 0


def test_slices_of_one_flat_buffer_are_saved_apart(convert, logits_gap, tmp_path):
    model = llama(tmp_path)
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(model.parameters()), model.parameters()
    )
    assert logits_gap(model, convert({"module": model.state_dict()}, config=tmp_path)) == 0


def test_the_tokenizer_beside_the_config_comes_along(convert, tmp_path):
    model = llama(tmp_path / "base")
    load_tokenizer("bytes").save(tmp_path / "base")
    folder = convert(model.state_dict(), config=tmp_path / "base" / "config.json")

    before, after = (AutoTokenizer.from_pretrained(place) for place in (tmp_path / "base", folder))
    assert after("naïve").input_ids == before("naïve").input_ids


def test_tensors_that_do_not_fit_the_config_are_refused_by_name(convert, tmp_path):
    state = llama(tmp_path).state_dict()
    with pytest.raises(InputError, match=r"lacks lm_head\.weight"):
        convert({name: tensor for name, tensor in state.items() if "head" not in name}, config=tmp_path)
    with pytest.raises(InputError, match=r"surplus model\.embed_layer_norm\.weight"):
        convert({**state, "model.embed_layer_norm.weight": torch.ones(16)}, config=tmp_path)

    llama(tmp_path, tie_word_embeddings=True)
    with pytest.raises(InputError, match=r"lm_head\.weight differs"):
        convert(state, config=tmp_path)


def test_a_llama_needs_a_usable_config(convert, tmp_path):
    state = llama(tmp_path).state_dict()
    (tmp_path / "params.json").write_text('{"dim": 16}')
    for options in ({}, {"config": tmp_path / "params.json"}, {"config": tmp_path / "absent.json"}):
        with pytest.raises(InputError, match="--config"):
            convert(state, **options)
    with pytest.raises(InputError, match="Leave out --heads"):
        convert(state, config=tmp_path, heads=4)
