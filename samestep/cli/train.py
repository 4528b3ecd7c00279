"""Train a recipe, or resume its run.

With no recipe, train the quickstart. Under `accelerate launch`, use that config's layout.
"""

import argparse

from samestep.cli._arguments import add_recipe, recipe_and_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)


def run(args: argparse.Namespace) -> int:
    from samestep.cli import STOPPED
    from samestep.config import load_recipe

    recipe = load_recipe(*recipe_and_overrides(args))  # before torch loads, so a typing error is told at once
    from samestep.training.run import train

    return STOPPED if train(recipe).status == "stopped" else 0
