"""For the test with a real Transformers 4, name a folder that holds it in $SAMESTEP_TRANSFORMERS_4:

pip install --no-deps --target FOLDER transformers==4.57.6 'tokenizers<0.23' 'huggingface_hub<1'
"""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from samestep import export, train, train_tokenizer
from samestep.checkpoint.stock import make_portable
from samestep.data.tokenizers import from_transformers, load_tokenizer
from tests.checkpoint import read_folders
from tests.checkpoint.read_folders import read
from tests.model.stock import saved_model
from tests.tiny import tiny_recipe

BASE = {"rope_type": "default", "rope_theta": 77.0}
YARN = BASE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
LONG = BASE | {"rope_type": "longrope", "short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [5.0] * 4}
LAYERS = {
    "full_attention": BASE | {"rope_type": "linear", "factor": 8.0},
    "sliding_attention": BASE | {"rope_theta": 9.0},
}
MODELS = {
    "llama": {"rope_parameters": BASE},
    "qwen2": {"rope_parameters": YARN},
    "gpt_neox": {"rope_parameters": BASE | {"partial_rotary_factor": 0.5}},
    "phi": {"rope_parameters": BASE | {"partial_rotary_factor": 0.25}},
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 48, "pad_token_id": 0},
    "gemma3_text": {"rope_parameters": LAYERS, "layer_types": [*LAYERS] * 2, "head_dim": 8},
    "mistral": {"rope_parameters": LONG | {"original_max_position_embeddings": 24}},
    "qwen3_moe": {"rope_parameters": BASE},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
}
_SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _SMALL | {"vocab_size": 257, "intermediate_size": 16, "pad_token_id": 0}
_GROUPED = _TEXT | {"num_key_value_heads": 2}
# Version 4 reads these from other places, or refuses what version 5 writes.
OTHERS = {
    "bigbird_pegasus": {"d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 16},
    "dbrx": {
        "d_model": 32,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 5.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 2},
        "rope_parameters": BASE,
    },
    "fuyu": {"text_config": _TEXT | {"model_type": "persimmon"}},
    "got_ocr2": {"text_config": _GROUPED, "vision_config": _SMALL | {"mlp_dim": 16, "output_channels": 8}},
}


@pytest.fixture(scope="module")
def pieces(tmp_path_factory, text):
    return train_tokenizer(text, tmp_path_factory.mktemp("pieces") / "pieces", vocab_size=300)


@pytest.fixture(scope="module")
def folders(tmp_path_factory, pieces):
    """Portable folders, each with what Transformers 5 made of it as it was first saved."""
    root = tmp_path_factory.mktemp("portable")
    for arch, keys in (MODELS | OTHERS).items():
        saved_model(root / arch, arch, initializer_range=0.2, **json.loads(json.dumps(keys)))

    load_tokenizer("bytes").save(root / "bytes")
    picture = {"extra_special_tokens": {"image_token": "<picture>"}}
    for name, source, options in [
        ("LlamaTokenizer", pieces, {"add_bos_token": False}),
        ("GemmaTokenizer", pieces, {"add_bos_token": True, **picture}),
        ("GPT2Tokenizer", root / "bytes", {"add_prefix_space": True}),
        ("Qwen2Tokenizer", root / "bytes", {"extra_special_tokens": ["<|im_end|>"]}),
        ("PreTrainedTokenizerFast", pieces, {}),
    ]:
        stock = getattr(transformers, name).from_pretrained(source, **options)
        stock.chat_template = (
            "{% for m in messages %}{{ image_token }}{{ m.content + eos_token }}{% endfor %}"
        )
        from_transformers(stock, name).save(root / name)

    meant = {}
    for folder in root.iterdir():
        if not (folder / "config.json").exists():
            transformers.LlamaConfig().save_pretrained(folder)
        meant[folder] = read(folder)
        make_portable(folder)
    return meant


def assert_same(found, meant, name):
    assert found == meant | (
        {"logits": pytest.approx(meant["logits"], abs=1e-4)} if "logits" in meant else {}
    ), name


def test_transformers_5_reads_a_folder_as_before(folders):
    for folder, meant in folders.items():
        assert_same(read(folder), meant, folder.name)


@pytest.mark.parametrize("arch", [arch for arch in MODELS if arch != "mamba2"])
def test_the_old_keys_alone_give_the_same_rotation(folders, tmp_path, arch):
    [folder] = [folder for folder in folders if folder.name == arch]
    config = json.loads((folder / "config.json").read_bytes())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    assert_same(read(tmp_path), folders[folder], arch)


@pytest.mark.slow
@pytest.mark.skipif("SAMESTEP_TRANSFORMERS_4" not in os.environ, reason="set SAMESTEP_TRANSFORMERS_4")
def test_transformers_4_gives_the_same_ids_and_logits(folders):
    environment = os.environ | {"PYTHONPATH": os.environ["SAMESTEP_TRANSFORMERS_4"]}
    words = [sys.executable, read_folders.__file__, *folders]
    printed = subprocess.run(words, env=environment, check=True, stdout=subprocess.PIPE).stdout
    for found, (folder, meant) in zip(json.loads(printed.splitlines()[-1]), folders.items(), strict=True):
        assert_same(found, meant, folder.name)


def test_an_export_says_when_version_4_cannot_run_it_alike(tmp_path, capsys):
    for arch in "llama", "recurrent_gemma":
        AutoConfig.for_model(arch).save_pretrained(tmp_path / arch)
        make_portable(tmp_path / arch)
        assert ("with Transformers 5" in capsys.readouterr().err) == (arch != "llama")


def test_an_export_keeps_what_converters_read(tmp_path, replies, pieces):
    train(tiny_recipe(tmp_path / "run", replies, tokenizer=pieces, train__steps=1))
    model = export(tmp_path / "run", tmp_path / "out")

    assert (model / "tokenizer.model").read_bytes() == (pieces / "tokenizer.model").read_bytes()
    assert AutoConfig.from_pretrained(model).n_ctx == 96
    settings = json.loads((model / "tokenizer_config.json").read_bytes())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert AutoTokenizer.from_pretrained(model).chat_template
    assert load_tokenizer(model).fingerprint == load_tokenizer(pieces).fingerprint


def test_gemma_3s_vision_tower_has_its_published_names(tmp_path, text):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = sizes | {"vocab_size": 257, "num_key_value_heads": 2, "head_dim": 8}
    pictures = sizes | {"image_size": 16, "patch_size": 8}
    base = saved_model(
        tmp_path / "base", "gemma3", text_config=words, vision_config=pictures, mm_tokens_per_image=4
    )
    train(tiny_recipe(tmp_path / "run", text, model__pretrained=tmp_path / "base", train__stop_at_step=0))
    model = export(tmp_path / "run", tmp_path / "out")

    assert "vision_tower.vision_model.post_layernorm.bias" in load_file(model / "model.safetensors")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    torch.testing.assert_close(reloaded.state_dict(), base.state_dict(), rtol=0, atol=0)


def test_the_old_keys_follow_a_change_to_an_exported_base(folders, tmp_path, text):
    [base] = [folder for folder in folders if folder.name == "gpt_neox"]
    changes = {"model__config__rope_theta": 55.0, "model__config__rotary_pct": 0.25}
    train(tiny_recipe(tmp_path / "run", text, model__pretrained=base, train__steps=1, **changes))

    config = json.loads((tmp_path / "run/model/config.json").read_bytes())
    assert [config[key] for key in ("rope_theta", "rotary_emb_base", "rotary_pct")] == [55.0, 55.0, 0.25]
