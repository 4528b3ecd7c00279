"""Overrides as flags, which is how a W&B agent passes them."""

import sys

import pytest
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from samestep import cli, load_recipe
from samestep.cli._arguments import recipe_and_overrides


def recipe_of(*words):
    return load_recipe(*recipe_and_overrides(cli._parse(list(words))))


@pytest.mark.parametrize("command", ["train", "plan", "verify", "inspect"])
def test_the_agent_s_spelling_of_a_value_means_that_value(command):
    values = {
        "seed": 3,
        "tensorboard": True,
        "tokenizer": None,
        "optim.lr": 1e-05,
        "optim.clip": None,
        "optim.betas": [0.8, 0.9],
        "wandb.name": "1.10",
        "wandb.notes": "a b=c",
        "samples.prompts": ["it's\n", "é \\", {"text": "x", "top_k": None}],
        "schedule": {"min_lr_ratio": 0.25},
    }
    config = {key: {"value": value} for key, value in values.items()}
    flags = create_sweep_command_args({"args": config})["args"]
    assert recipe_of(command, "gpt2-124m", *flags) == load_recipe("gpt2-124m", values)


def test_flags_and_their_abbreviations_stay_flags():
    args = cli._parse(["plan", "--seed=2", "--lay=ddp", "gpt2-124m", "--gpus=2", "seed=1", "--js"])
    assert (args.layout, args.gpus, args.json) == ("ddp", 2, True)
    assert load_recipe(*recipe_and_overrides(args)) == load_recipe("gpt2-124m", ["seed=2"])

    args = cli._parse(["verify", "--steps=2", "--train.steps=9"])
    assert (args.steps, args.words) == (2, ["train.steps=9"])


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--layuot=ddp", "Did you mean --layout?"),
        ("--jsno", "Did you mean --json?"),
        ("--gpu=1", "ambiguous option"),
        ("--bogus", "unrecognized arguments: --bogus"),
        ("--seed", "as in --seed=VALUE"),
        ("--learning_rate=1", "Did you mean optim.lr?"),
        ("--optim.lrr=1", "Did you mean optim.lr?"),
        ("--optim.lr=", "has no value"),
    ],
)
def test_a_mistake_is_named(word, message, capsys):
    with pytest.raises(SystemExit) as caught:
        sys.exit(cli.main(["inspect" if "optim" in message + word else "plan", word]))
    assert caught.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("words", "recipe"), [(["--seed=1"], "default"), (["--seed=1", "mine"], "mine")])
def test_a_script_keeps_its_default_recipe_unless_one_is_named(words, recipe, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pretrain.py", *words])
    monkeypatch.setattr(cli, "main", lambda words: recipe_and_overrides(cli._parse(words)))
    assert cli.train_script("default") == (recipe, ["seed=1"])
