"""Train a recipe, or resume its run.

With no recipe, train the quickstart. Under `accelerate launch`, use that config's layout.
"""

import argparse
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from samestep.cli._arguments import add_recipe, add_trust, recipe_and_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    add_trust(parser)


def run(args: argparse.Namespace) -> int:
    from samestep.cli import STOPPED
    from samestep.config import load_recipe

    recipe = load_recipe(*recipe_and_overrides(args))  # before torch loads, so a typing error is told at once
    with _unseen_by_the_collector():
        from samestep.training.trainer import train

    return STOPPED if train(recipe, trust_remote_code=args.trust_remote_code).status == "stopped" else 0


@contextmanager
def _unseen_by_the_collector() -> Iterator[None]:
    """The libraries' objects last as long as the process, and each full collection would walk them all."""
    if "torch" in sys.modules or not gc.isenabled():  # the process is a caller's, and so is its garbage
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
