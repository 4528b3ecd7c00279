"""Arguments that several commands take: a recipe and its overrides, or a finished model and its sampling."""

import argparse
import ast
import difflib
import json
import re
from contextlib import suppress
from typing import Any


def keywords(args: argparse.Namespace, *but: str) -> dict[str, Any]:
    """The arguments that are set, for a command whose function takes them under the same names."""
    own = {"command", "run", "takes_recipe", "words", "json", *but}
    return {name: value for name, value in vars(args).items() if name not in own and value is not None}


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="[RECIPE] key=value",
        help="a YAML file or a name from `samestep recipes`, then overrides such as optim.lr=3e-4 or, as a "
        "W&B agent passes them, --optim.lr=3e-4",
    )
    parser.set_defaults(takes_recipe=True)


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-remote-code", action="store_true", help="let a model's own Python code run")


def parse_with_overrides(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Each `--key=value` joins the words of `add_recipe` as `key=value`, after the others, so it wins."""
    flags = ["help", *re.findall(r"--([\w-]+)", parser.format_usage())]
    overrides = [word for word in words if word.startswith("--") and _is_override(word, flags, parser)]

    args = parser.parse_intermixed_args([word for word in words if word not in overrides])
    for key, _, value in (word.removeprefix("--").partition("=") for word in overrides):
        args.words.append(f"{key}={_as_yaml(value)}")
    return args


def recipe_and_overrides(args: argparse.Namespace) -> tuple[str | None, list[str]]:
    """Split the words of `add_recipe`. The recipe is None when only overrides were given."""
    from samestep.config import load_recipe
    from samestep.config.services import sweep_trial

    words: list[str] = args.words
    recipe, overrides = (words[0], words[1:]) if names_recipe(words) else (None, words)
    if trial := sweep_trial():  # or it would resume the trial before it, or be refused by that one
        tree = load_recipe(recipe, overrides).model_dump()
        places = {"run_dir": tree["run_dir"], "checkpoint.mirror": tree["checkpoint"].get("mirror")}
        own = {key: f"{place.rstrip('/')}/{trial}" for key, place in places.items() if place}
        overrides = [*overrides, *(f"{key}={json.dumps(own[key], ensure_ascii=False)}" for key in own)]
    return recipe, overrides


def names_recipe(words: list[str]) -> bool:
    return bool(words) and ("=" not in words[0] or "/" in words[0].partition("=")[0])


def _is_override(word: str, flags: list[str], parser: argparse.ArgumentParser) -> bool:
    """What is neither a key nor like a flag counts as one too, since the recipe can say what was meant."""
    from samestep.config import Recipe

    name, equals, _ = word.removeprefix("--").partition("=")
    if name not in flags and name.partition(".")[0] in Recipe.model_fields:
        if not equals:
            parser.error(f"{word}: an override needs its value after an equals sign, as in {word}=VALUE")
        return True
    if any(flag.startswith(name) for flag in flags):  # argparse takes abbreviations
        return False
    if nearest := difflib.get_close_matches(name, flags, n=1, cutoff=0.7):
        parser.error(f"--{name}: unknown flag. Did you mean --{nearest[0]}?")
    return bool(equals)


def _as_yaml(value: str) -> str:
    """An agent spells values as Python does. YAML reads its None, and its escapes in a list, otherwise."""
    if value == "None" or value.startswith(("[", "(", "{")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return json.dumps(ast.literal_eval(value), ensure_ascii=False)
    return value


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub id, a model folder or a run folder")
    add_trust(parser)
    group = parser.add_argument_group("loading")
    group.add_argument("--tokenizer", help="for a model saved without one: any tokenizer a recipe can name")
    group.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")
    group.add_argument(
        "--precision",
        default="auto",
        choices=["auto", "fp32", "bf16", "fp16"],
        help="auto is bf16 on a GPU that has it, and fp32 elsewhere",
    )


def add_sampling(parser: argparse.ArgumentParser) -> None:
    from samestep.config.evaluation import STREAMED, Sampling

    parser.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    group = parser.add_argument_group("sampling")
    for name, default in STREAMED:
        flag, about = f"--{name.replace('_', '-')}", Sampling.model_fields[name].description
        if isinstance(default, bool):
            group.add_argument(flag, action="store_true", help=about)
        else:
            about = f"{about} (default: {default})"
            group.add_argument(flag, type=type(default), default=default, metavar="N", help=about)
    group.add_argument(
        "--seed", type=int, default=0, metavar="N", help="Another seed, another reply. (default: 0)"
    )


def show(piece: str) -> None:
    print(piece, end="", flush=True)
