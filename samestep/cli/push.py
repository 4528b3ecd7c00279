"""Push a run's model, or one of its checkpoints, to the Hugging Face Hub."""

import argparse

from samestep.cli._arguments import add_trust, keywords
from samestep.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run's folder")
    parser.add_argument("repo_id", nargs="?", metavar="REPO_ID", help="OWNER/NAME; by default the recipe's")
    parser.add_argument("--step", type=int, help="push this step's checkpoint, to a branch of its own")
    parser.add_argument("--revision", metavar="BRANCH", help="push to this branch")
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16", "fp16"], help="of the weights; by default the recipe's hub.dtype"
    )
    add_trust(parser)

    visibility = parser.add_mutually_exclusive_group()
    for flag, private in [("private", True), ("public", False)]:
        visibility.add_argument(
            f"--{flag}",
            dest="private",
            action="store_const",
            const=private,
            help=f"make a new repository {flag}",
        )


def run(args: argparse.Namespace) -> int:
    from samestep.cli import FAILED
    from samestep.publishing.hub import push

    try:
        url = push(args.folder, **keywords(args, "folder"))
    except ConnectionError as error:
        say(f"error: nothing was pushed: {error}. Run the same command again later.")
        return FAILED
    print(url)
    return 0
