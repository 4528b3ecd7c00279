import json

import pytest
from transformers import AutoModelForCausalLM

from samestep import InputError, export, train
from samestep.data.tokenizers import load_tokenizer
from tests.model.stock import saved_model
from tests.tiny import assert_same_run, tiny_recipe


def test_a_finished_run_stands_for_its_model(tmp_path, text):
    base = tiny_recipe(tmp_path / "base", text, train__steps=2)
    tuning = {"tokenizer": None, "tuning__method": "lora", "train__steps": 1}
    by_run = tiny_recipe(tmp_path / "by_run", text, model__pretrained=tmp_path / "base", **tuning)

    train(base)
    train(by_run)
    train(tiny_recipe(tmp_path / "by_model", text, model__pretrained=tmp_path / "base/model", **tuning))
    assert_same_run(tmp_path / "by_run", tmp_path / "by_model", tolerance=0)
    adapter = json.loads((tmp_path / "by_run/model/adapter/adapter_config.json").read_bytes())
    assert adapter["base_model_name_or_path"] == str(tmp_path / "base/model")


@pytest.mark.parametrize("special", [True, False])
def test_a_token_beyond_the_embedding_is_refused_only_where_it_is_used(tmp_path, replies, special):
    saved_model(tmp_path / "base", "llama")
    tokenizer = load_tokenizer("bytes").hf()
    tokenizer.add_tokens(["<picture>"], special_tokens=special)
    tokenizer.save_pretrained(tmp_path / "base")
    recipe = tiny_recipe(
        tmp_path / "run", replies, model__pretrained=tmp_path / "base", tokenizer=None, train__steps=1
    )

    template = "{% for m in messages %}<picture>{{ m.content + eos_token }}{% endfor %}"
    with pytest.raises(InputError, match="hold '<picture>', whose id 257 is beyond"):
        train(recipe, {"data.chat.template": template})
    assert train(recipe).status == "finished"


def test_nobody_is_asked_to_run_a_configs_code(tmp_path, text, monkeypatch):
    saved_model(tmp_path / "base", "llama")
    file = tmp_path / "base/config.json"
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"auto_map": classes}))
    (tmp_path / "base/own.py").write_text("raise SystemExit('the code ran')")
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(prompt))

    train(tiny_recipe(tmp_path / "run", text, model__pretrained=tmp_path / "base", train__steps=1))
    model = export(tmp_path / "run", tmp_path / "out")
    assert (
        type(AutoModelForCausalLM.from_pretrained(model, trust_remote_code=True)).__name__
        == "LlamaForCausalLM"
    )
