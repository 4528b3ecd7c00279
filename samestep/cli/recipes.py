"""List the bundled recipes and layouts, or print one."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the recipe or layout to print")
    parser.add_argument("--path", action="store_true", help="print where its file is, as for --config_file")


def run(args: argparse.Namespace) -> None:
    from samestep.config import recipes

    found = recipes(args.name)
    if args.name:
        print(found[0].path if args.path else found[0].path.read_text(encoding="utf-8").rstrip())
        return

    width = max(len(entry.name) for entry in found)
    for kind, title in [
        ("recipe", "Recipes, for samestep train"),
        ("layout", "Layouts, for accelerate launch"),
    ]:
        print(f"{title}:")
        for entry in found:
            if entry.kind == kind:
                print(f"  {entry.name:<{width}}  {entry.path if args.path else entry.summary}")
