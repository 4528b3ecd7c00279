"""Stream a model's continuation of a prompt, or its answer if it has a chat template."""

import argparse

from samestep.cli._arguments import add_model, add_sampling, keywords, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="with none, a new document begins")
    parser.add_argument(
        "--raw", action="store_true", help="continue the text as it is, with no chat template"
    )
    add_sampling(parser)


def run(args: argparse.Namespace) -> None:
    from samestep.inference.generate import generate

    generate(**keywords(args), on_text=show, echo=True)
    print()
