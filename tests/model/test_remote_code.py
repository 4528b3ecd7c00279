"""A model folder's own code runs only with `trust_remote_code`."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, LlamaConfig, dynamic_module_utils

from samestep import InputError, chat, export, generate, train
from samestep.cli import main
from samestep.data.tokenizers import load_tokenizer, trusting_tokenizers
from samestep.inference.loading import load
from samestep.model import remote_code
from tests.model import own_model
from tests.model.own_model import PlainConfig, PlainModel, SharperLlama
from tests.model.test_registered import IDS, WithLogits, forget
from tests.plain import plain_steps
from tests.tiny import CONFIGS, curve, tiny_recipe

TOKENIZER = """
from tokenizers import normalizers
from transformers import PreTrainedTokenizerFast

class Lower(PreTrainedTokenizerFast):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.backend_tokenizer.normalizer = normalizers.Lowercase()

class Backwards(PreTrainedTokenizerFast):
    def encode(self, text, **options):
        return super().encode(text[::-1], **options)
"""
READER = """
import sys, torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    torch.save(model(torch.arange(3, 19)[None])[0], f"{folder}/logits.pt")
"""


@pytest.fixture(autouse=True)
def _apart(monkeypatch, tmp_path_factory):
    modules = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(modules))
    monkeypatch.setattr(remote_code, "REMOTE_CODE_CACHE", modules)
    monkeypatch.setenv("HF_MODULES_CACHE", str(modules))
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(prompt))
    forget(monkeypatch)


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | keys))


def with_code(folder, model, extra=""):
    """Its classes lie in a second file, and importing the first leaves a trace."""
    model.save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    shutil.copy(own_model.__file__, folder / "parts.py")
    trace = f"open({str(folder.parent / 'ran')!r}, 'w').close()"
    (folder / "own.py").write_text(f"from .parts import *\n{trace}\n{extra}")

    classes = {"AutoModelForCausalLM": f"own.{type(model).__name__}"}
    if isinstance(model, PlainModel):
        classes["AutoConfig"] = "own.PlainConfig"
    edit(folder / "config.json", auto_map=classes)
    return model


def tuning(folder, data, **keys):
    keys = {"model__pretrained": folder / "base", "tokenizer": None, "train__steps": 2} | keys
    return tiny_recipe(folder / "run", data, **keys)


def sharper():
    return SharperLlama(LlamaConfig(vocab_size=257, **CONFIGS["llama"]))


def test_trusted_code_trains_and_travels_with_the_run(tmp_path, replies):
    model = with_code(tmp_path / "base", PlainModel(PlainConfig()))
    train(recipe := tuning(tmp_path, replies), {"train.stop_at_step": 1}, trust_remote_code=True)
    train(recipe, trust_remote_code=True)
    expected = plain_steps(WithLogits(model), recipe)
    assert curve(tmp_path / "run", "loss") == pytest.approx(expected["loss"], rel=1e-4)

    for file in (tmp_path / "base").glob("*.py"):
        file.unlink()
    out = tmp_path / "out"
    assert main(["export", str(tmp_path / "run"), "--out", str(out), "--trust-remote-code"]) == 0
    loaded = load(out, tokenizer=None, device="cpu", precision="fp32", trust_remote_code=True).model
    torch.testing.assert_close(loaded(IDS).logits, model(IDS)[0], rtol=0, atol=1e-4)
    assert main(["generate", str(out), "--max-new-tokens", "2", "--trust-remote-code"]) == 0
    chat(out, max_new_tokens=2, trust_remote_code=True).reply("hello")


@pytest.mark.slow
def test_stock_transformers_gives_the_exports_logits(tmp_path, text):
    expected = {}
    for name, model in {"plain": PlainModel(PlainConfig()), "llama": sharper()}.items():
        with_code(tmp_path / name / "base", model)
        train(recipe := tuning(tmp_path / name, text), trust_remote_code=True)
        plain_steps(WithLogits(model), recipe)
        expected[tmp_path / name / "run/model"] = model(IDS)[0]
        shutil.rmtree(tmp_path / name / "base")

    subprocess.run([sys.executable, "-c", READER, *expected], check=True)
    for folder, logits in expected.items():
        torch.testing.assert_close(torch.load(folder / "logits.pt"), logits, rtol=0, atol=1e-3)


def test_nothing_runs_unasked_and_the_refusal_names_the_flag(tmp_path, text):
    with_code(tmp_path / "base", PlainModel(PlainConfig()))
    for call in lambda: train(tuning(tmp_path, text)), lambda: generate(tmp_path / "base"):
        with pytest.raises(InputError, match="--trust-remote-code"):
            call()
    with pytest.raises(InputError, match="trust_remote_code"):
        tuning(tmp_path, text, model__trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("registers_itself", [False, True])
def test_trust_does_not_outlive_its_run(tmp_path, text, registers_itself):
    registering = (
        "from transformers import AutoConfig, AutoModelForCausalLM\n"
        "AutoConfig.register('plain', PlainConfig)\nAutoModelForCausalLM.register(PlainConfig, PlainModel)"
    )
    with_code(tmp_path / "base", PlainModel(PlainConfig()), registering * registers_itself)
    train(recipe := tuning(tmp_path, text), {"train.stop_at_step": 1}, trust_remote_code=True)
    assert bool(MODEL_FOR_CAUSAL_LM_MAPPING._extra_content) == registers_itself

    for call in (
        lambda: train(recipe),
        lambda: export(tmp_path / "run", tmp_path / "out"),
        lambda: generate(tmp_path / "run"),
        lambda: generate(tmp_path / "base"),
    ):
        with pytest.raises(InputError, match="--trust-remote-code"):
            call()
    with pytest.raises(InputError, match=r"model\.arch: plain is"):
        train(tiny_recipe(tmp_path / "next", text, "plain"))


def test_transformers_own_class_never_stands_in_silently(tmp_path, text, capfd):
    with_code(tmp_path / "base", sharper())
    train(tuning(tmp_path, text, train__stop_at_step=1), trust_remote_code=True)
    with pytest.raises(InputError, match="--trust-remote-code"):
        export(tmp_path / "run", tmp_path / "out")

    loaded = load(tmp_path / "base", tokenizer=None, device="cpu", precision="fp32")
    assert type(loaded.model).__name__ == "LlamaForCausalLM"
    assert "has code of its own, but Transformers' LlamaForCausalLM runs" in capfd.readouterr().err


def test_a_run_does_not_resume_with_other_code(tmp_path, text):
    with_code(tmp_path / "base", sharper())
    train(recipe := tuning(tmp_path, text), {"train.stop_at_step": 1}, trust_remote_code=True)
    with pytest.raises(
        InputError, match=r"its own code \(--trust-remote-code\) is not what the run began with"
    ):
        train(recipe)

    parts = tmp_path / "base/parts.py"
    parts.write_text(parts.read_text().replace("logits * 3", "logits * 4"))
    with pytest.raises(
        InputError, match=r"its own code \(--trust-remote-code\) is not what the run began with"
    ):
        train(recipe, trust_remote_code=True)


def test_code_from_another_repository_is_carried_too(tmp_path, text):
    with_code(tmp_path / "base", sharper())
    shutil.copytree(tmp_path / "base", tmp_path / "code")
    (tmp_path / "base/own.py").unlink()
    edit(
        tmp_path / "base/config.json", auto_map={"AutoModelForCausalLM": f"{tmp_path}/code--own.SharperLlama"}
    )
    train(tuning(tmp_path, text, train__steps=1), trust_remote_code=True)

    shutil.rmtree(tmp_path / "code")
    loaded = load(tmp_path / "run", tokenizer=None, device="cpu", precision="fp32", trust_remote_code=True)
    assert type(loaded.model).__name__ == "SharperLlama"


def test_a_hub_models_code_is_read_at_its_revision(tmp_path, text, monkeypatch):
    repository, commit = tmp_path / "hub/models--owner--name", "a" * 40
    model = with_code(repository / "snapshots" / commit, PlainModel(PlainConfig()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    recipe = tuning(tmp_path, text, model__pretrained="owner/name", model__revision=commit, train__steps=1)
    with pytest.raises(InputError, match="--trust-remote-code"):
        train(recipe)
    train(recipe, trust_remote_code=True)
    assert curve(tmp_path / "run", "loss") == pytest.approx(plain_steps(WithLogits(model), recipe)["loss"])
    assert (tmp_path / "run/model/parts.py").is_file()


def test_code_that_fails_is_one_message(tmp_path, text):
    with_code(tmp_path / "base", PlainModel(PlainConfig()), "1 / 0")
    with pytest.raises(InputError, match=r"model\.pretrained: .* cannot be loaded: ZeroDivisionError"):
        train(tuning(tmp_path, text), trust_remote_code=True)


def test_a_tokenizers_code_is_needed_only_to_build_it(tmp_path):
    for name in "Lower", "Backwards":
        load_tokenizer("bytes").save(tmp_path / name)
        (tmp_path / name / "own.py").write_text(TOKENIZER)
        keys = {"tokenizer_class": name, "auto_map": {"AutoTokenizer": [None, f"own.{name}"]}}
        edit(tmp_path / name / "tokenizer_config.json", **keys)

    with trusting_tokenizers(True):
        tokenizer = load_tokenizer(tmp_path / "Lower")
        with pytest.raises(InputError, match="gives other ids than its tokenizer"):
            load_tokenizer(tmp_path / "Backwards")
    assert tokenizer.encode("Fox") == tokenizer.hf().encode("Fox") == load_tokenizer("bytes").encode("fox")
    with pytest.raises(InputError, match="--trust-remote-code"):
        load_tokenizer(tmp_path / "Lower")
