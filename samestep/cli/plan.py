"""Check a recipe without training, and estimate its steps, memory, disk and Hub storage."""

import argparse
import dataclasses
import json

from samestep.cli._arguments import add_recipe, add_trust, keywords, recipe_and_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    add_trust(parser)
    parser.add_argument(
        "--layout",
        help="single, ddp, zero1, zero2, zero3, fsdp or pipeline; a bundled layout; or a launch config",
    )
    parser.add_argument(
        "--gpus", type=int, metavar="N", help="how many, or 0 for a CPU (default: this machine's)"
    )
    parser.add_argument(
        "--gpu-memory", type=float, metavar="GIB", help="of each (default: this machine's, or 80)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def run(args: argparse.Namespace) -> None:
    from samestep.planning.plan import plan

    found = plan(*recipe_and_overrides(args), **keywords(args))
    facts = {key: value for key, value in dataclasses.asdict(found).items() if key != "summary"}
    verdicts = {"fits": found.fits, "fits_free_hub": found.fits_free_hub}
    print(json.dumps(facts | verdicts) if args.json else found)
