import dataclasses
import json
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from samestep.cli import main
from samestep.convert.importing import import_checkpoint
from samestep.data.tokenizers import load_tokenizer
from samestep.errors import InputError
from tests.convert.reference import GPT, GPTConfig

ROUNDING = 2e-5
ALPHABET = "zyx\n .,'!?ABCabcdeé語"  # unsorted, as ids need not follow code points


def nanogpt(*, bias=False, prefix="", **sizes):
    model = GPT(GPTConfig(**sizes), bias=bias, gelu="none")
    return model, {
        "model": {prefix + name: tensor for name, tensor in model.state_dict().items()},
        "optimizer": torch.optim.SGD(model.parameters()).state_dict(),
        "model_args": {**dataclasses.asdict(model.config), "bias": bias, "dropout": 0.2},
        "iter_num": 2000,
        "best_val_loss": torch.tensor(1.5),
        "config": {
            "dataset": "plays",
            "n_layer": 12,
            "bias": False,
        },  # the flags, which a resumed run ignores
    }


def write_meta(folder, alphabet=ALPHABET):
    folder.mkdir(parents=True)
    stoi = {character: index for index, character in enumerate(alphabet)}
    meta = {"vocab_size": len(alphabet), "itos": dict(enumerate(alphabet)), "stoi": stoi}
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))
    return folder / "meta.pkl"


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module._orig_mod."])
def test_nanogpt_keeps_its_logits(convert, logits_gap, bias, prefix):
    model, content = nanogpt(bias=bias, prefix=prefix)
    content["model"][f"{prefix}transformer.h.0.attn.bias"] = torch.ones(1, 1, 12, 12).tril()
    folder = convert(content)

    assert logits_gap(model, folder) < ROUNDING
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("zipped", [True, False])
def test_build_nanogpt_keeps_its_logits_without_its_config_class(tmp_path, logits_gap, monkeypatch, zipped):
    model = GPT(GPTConfig(), bias=True, gelu="tanh")
    with monkeypatch.context() as script:
        script.setattr(GPTConfig, "__module__", "__main__")
        script.setattr(sys.modules["__main__"], "GPTConfig", GPTConfig, raising=False)
        content = {"model": model.state_dict(), "config": model.config, "step": 19072, "val_loss": 3.07}
        torch.save(content, tmp_path / "model_19072.pt", _use_new_zipfile_serialization=zipped)

    assert main(["import", str(tmp_path / "model_19072.pt"), "--out", str(tmp_path / "a" / "b")]) == 0
    assert logits_gap(model, tmp_path / "a" / "b") < ROUNDING


@pytest.mark.parametrize(
    ("bias", "approximation", "gelu", "same"),
    [
        (False, "none", None, True),
        (True, "tanh", None, True),
        (True, "none", "exact", True),
        (True, "none", None, False),
    ],
)
def test_a_bare_state_dict_takes_heads_and_gelu(convert, logits_gap, bias, approximation, gelu, same):
    model = GPT(GPTConfig(), bias=bias, gelu=approximation)
    gap = logits_gap(model, convert(model.state_dict(), heads=4, gelu=gelu))
    assert gap < ROUNDING if same else gap > 5 * ROUNDING


def test_an_untied_head_stays_untied(convert, logits_gap):
    model = GPT(GPTConfig(), bias=True, gelu="tanh", tied=False)
    assert logits_gap(model, convert(model.state_dict(), heads=4)) < ROUNDING


def test_safetensors_with_one_of_the_tied_names(tmp_path, logits_gap):
    model = GPT(GPTConfig(), bias=True, gelu="tanh")
    save_model(model, tmp_path / "gpt.safetensors")
    assert (
        logits_gap(model, import_checkpoint(tmp_path / "gpt.safetensors", tmp_path / "m", heads=4)) < ROUNDING
    )


def test_weights_from_transformers_are_not_transposed(convert, logits_gap):
    config = GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=4, initializer_range=0.5)
    model = GPT2LMHeadModel(config).eval()
    assert logits_gap(model, convert(model.transformer.state_dict(), heads=4)) < ROUNDING


def test_mixed_precisions_lose_nothing(convert, logits_gap):
    model, content = nanogpt()
    model.transformer.wte.weight.data = model.transformer.wte.weight.data.bfloat16().float()
    for name in ("transformer.wte.weight", "lm_head.weight"):
        content["model"][name] = model.lm_head.weight.detach().bfloat16()
    assert logits_gap(model, convert(content)) < ROUNDING


def test_numpy_numbers_and_paths_beside_the_weights_are_ignored(convert, logits_gap, tmp_path):
    model, content = nanogpt()
    content |= {"best_val_loss": np.float64(1.5), "losses": np.arange(3.0), "out": tmp_path}
    assert logits_gap(model, convert(content)) < ROUNDING


@pytest.mark.parametrize("given", [False, True])
def test_a_character_model_keeps_its_ids(convert, tmp_path, given):
    meta = write_meta(tmp_path / "data" / ("elsewhere" if given else "plays"))
    folder = convert(nanogpt()[1], tokenizer=meta if given else None)

    tokenizer, text = AutoTokenizer.from_pretrained(folder), "A cab , é  語 !\n\nzed 'd ."
    assert tokenizer(text).input_ids == [ALPHABET.index(character) for character in text]
    assert tokenizer.decode(tokenizer(text).input_ids) == text
    assert AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id is None


def test_another_corpus_characters_are_refused(convert, tmp_path):
    write_meta(tmp_path / "data" / "plays", "abc")
    with pytest.raises(InputError, match=r"meta\.pkl lists 3 characters.*20 tokens"):
        convert(nanogpt()[1])


@pytest.mark.parametrize(("rows", "doubted"), [(20, False), (21, True), (64, False)])
def test_a_tokenizer_too_small_for_padding_to_explain_gets_a_warning(
    convert, tmp_path, capsys, rows, doubted
):
    convert(nanogpt(vocab_size=rows)[1], tokenizer=write_meta(tmp_path / "characters"))
    assert ("check that the model was trained with this tokenizer" in capsys.readouterr().err) == doubted


def test_an_unknown_vocabulary_gets_no_tokenizer_and_a_warning(convert, capsys):
    assert not list(convert(nanogpt()[1]).glob("tokenizer*"))
    assert "--tokenizer" in capsys.readouterr().err


def test_padding_rows_keep_their_logits_and_are_never_sampled(convert, logits_gap):
    model, content = nanogpt(vocab_size=600)
    folder = convert(content, tokenizer="bytes")
    assert logits_gap(model, folder) < ROUNDING

    torch.manual_seed(0)
    stock, start = AutoModelForCausalLM.from_pretrained(folder), torch.ones(40, 1, dtype=torch.long)
    drawn = stock.generate(start, do_sample=True, top_k=0, max_new_tokens=5)
    assert drawn.max() < len(AutoTokenizer.from_pretrained(folder))


def test_a_gpt2_sized_vocabulary_gets_the_gpt2_tokenizer(convert):
    try:
        load_tokenizer("gpt2")
    except InputError:
        pytest.skip("GPT-2's tokenizer cannot be fetched")
    folder = convert(nanogpt(vocab_size=50304)[1])

    assert AutoTokenizer.from_pretrained(folder)("Hello world").input_ids == [15496, 995]
    generation = json.loads((folder / "generation_config.json").read_text())
    assert (generation["eos_token_id"], generation["suppress_tokens"]) == (50256, list(range(50257, 50304)))


@pytest.mark.parametrize("name", nanogpt(bias=True, n_layer=1)[1]["model"])
def test_a_missing_tensor_is_refused_by_name(convert, tmp_path, name):
    content = nanogpt(bias=True, n_layer=1)[1]
    del content["model"][name]
    with pytest.raises(InputError, match=f"lacks.*{name}"):
        convert(content)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("name", "tensor", "said"),
    [
        ("transformer.h.0.attn.q_norm.weight", torch.ones(4), "surplus"),
        ("transformer.h.2.ln_1.weight", torch.ones(16), "surplus"),
        ("transformer.ln_f.bias", torch.ones(16), "surplus"),
        ("lm_head.bias", torch.ones(20), "surplus"),
        ("transformer.h.1.attn.c_attn.weight", torch.ones(16, 48), "shape"),
        ("transformer.ln_f.weight", torch.ones(16, dtype=torch.int8), "unquantised"),
    ],
)
def test_a_tensor_that_does_not_belong_is_refused_by_name(convert, name, tensor, said):
    content = nanogpt()[1]
    content["model"][name] = tensor
    with pytest.raises(InputError, match=said) as refusal:
        convert(content)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("bare", "options", "said"),
    [
        (True, {}, "--heads"),
        (True, {"heads": 3}, "do not divide"),
        (True, {"heads": 0}, "do not divide"),
        (False, {"heads": 2}, "records 4 heads"),
        (False, {"gelu": "relu"}, "exact or tanh"),
        (False, {"tokenizer": "bytes"}, "knows 20 tokens"),
        (False, {"tokenizer": "chars"}, "meta.pkl"),
        (False, {"tokenizer": "nowhere/meta.pkl"}, "no file"),
    ],
)
def test_options_that_do_not_fit_are_refused(convert, bare, options, said):
    content = nanogpt()[1]
    with pytest.raises(InputError, match=said):
        convert(content["model"] if bare else content, **options)


def test_pickled_code_is_not_run(convert, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = nanogpt()[1]
    with pytest.raises(InputError, match="mkdir"):
        convert({**content, "config": MakesFolder()})

    torch.save(
        {**content, "config": MakesFolder()}, tmp_path / "old.pt", _use_new_zipfile_serialization=False
    )
    with pytest.raises(InputError):
        import_checkpoint(tmp_path / "old.pt", tmp_path / "stock")

    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(InputError, match="mkdir"):
        convert(content, tokenizer=tmp_path / "meta.pkl")
    assert not (tmp_path / "ran").exists()


def test_what_is_no_checkpoint_exits_2_and_a_full_folder_is_left_alone(tmp_path, capsys):
    torch.save(nanogpt()[1], tmp_path / "ckpt.pt")
    torch.save([1, 2], tmp_path / "list.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "ckpt.pt").read_bytes()[:5000])
    (tmp_path / "text.pt").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "empty.pt").touch()

    for name in ("list.pt", "cut.pt", "text.pt", "empty.pt", "absent.pt"):
        assert main(["import", str(tmp_path / name), "--out", str(tmp_path / "stock")]) == 2
        assert name in capsys.readouterr().err
    assert main(["import", str(tmp_path / "ckpt.pt"), "--out", str(tmp_path)]) == 2
    assert (tmp_path / "ckpt.pt").exists()
