"""Arguments that several commands share."""

import argparse


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="[RECIPE] key=value",
        help="a YAML file or a name from `samestep recipes`, then overrides such as optim.lr=3e-4",
    )


def recipe_and_overrides(args: argparse.Namespace) -> tuple[str | None, list[str]]:
    """Split the words of `add_recipe`. The recipe is None when only overrides were given."""
    words: list[str] = args.words
    return (words[0], words[1:]) if names_recipe(words) else (None, words)


def names_recipe(words: list[str]) -> bool:
    return bool(words) and ("=" not in words[0] or "/" in words[0].partition("=")[0])
