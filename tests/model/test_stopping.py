import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from samestep import load_recipe, train
from samestep.data.tokenizers import load_tokenizer
from samestep.model.pretrained import Pretrained
from samestep.model.spec import ModelSpec
from samestep.model.stopping import warn_if_cannot_stop
from tests.tiny import CONFIGS, tiny_recipe

STOP = 256


def save_base(folder, *, knows_stop, tied=False):
    """A token that a model never met ends up with nearly the row of every other such token."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=257, tie_word_embeddings=tied, **CONFIGS["llama"]))
    rows = model.lm_head.weight.data
    unmet = slice(STOP - 3, STOP + (not knows_stop))
    rows[unmet] = rows[STOP - 3] + 0.01 * rows[unmet]
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("method", "tied", "knows_stop", "warned"),
    [
        ("lora", False, False, True),
        ("lora", True, False, True),
        ("lora", False, True, False),
        ("full", False, False, False),
    ],
)
def test_a_frozen_head_that_cannot_tell_the_stop_token_is_pointed_out(
    tmp_path, capsys, method, tied, knows_stop, warned
):
    base = Pretrained(save_base(tmp_path, knows_stop=knows_stop, tied=tied), None)
    recipe = load_recipe({"model": {"pretrained": base.name}, "tuning": {"method": method}})
    warn_if_cannot_stop(ModelSpec(recipe, base.config(), base), load_tokenizer("bytes"), [STOP])

    assert ("cannot tell the stop token <|endoftext|> from 3 more" in capsys.readouterr().err) == warned


def test_a_run_is_warned_before_its_first_step(tmp_path, replies, capsys):
    base = save_base(tmp_path / "base", knows_stop=False)
    train(
        tiny_recipe(
            tmp_path / "run",
            replies,
            model__pretrained=base,
            tuning={"method": "lora", "train_tokens": []},
            train__steps=1,
        )
    )
    assert "may never stop" in capsys.readouterr().err.partition("step 1/1")[0]
