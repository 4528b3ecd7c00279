"""Train a recipe, or resume its run.

With no recipe, train the quickstart. Under `accelerate launch`, use that config's layout.
"""

import argparse

from samestep.cli._arguments import add_recipe, add_trust, recipe_and_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    add_trust(parser)


def run(args: argparse.Namespace) -> int:
    from samestep.cli import STOPPED
    from samestep.config import load_recipe

    recipe = load_recipe(*recipe_and_overrides(args))  # before torch loads, so a typing error is told at once
    from samestep.training.trainer import train

    return STOPPED if train(recipe, trust_remote_code=args.trust_remote_code).status == "stopped" else 0
