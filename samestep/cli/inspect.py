"""Show the first rows of a recipe or a run, or those of one step, with the trained tokens marked."""

import argparse
import json
import os
import sys
from typing import TYPE_CHECKING

from samestep.cli._arguments import add_recipe, recipe_and_overrides
from samestep.console import say
from samestep.errors import printable

if TYPE_CHECKING:
    from samestep.data.inspection import InspectedRow

_GREEN = "\x1b[32m{}\x1b[0m"
_BRACKETS = "[[{}]]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--rows", type=_count, default=3, metavar="N|all", help="how many rows (default: 3)")
    which.add_argument(
        "--step", type=int, metavar="K", help="the rows of update K, from 1; RECIPE may be a run's folder"
    )
    parser.add_argument(
        "--json", action="store_true", help="a line for each row, with input_ids, position_ids and targets"
    )


def run(args: argparse.Namespace) -> None:
    from samestep.planning.inspection import inspect

    inspection = inspect(*recipe_and_overrides(args), rows=args.rows, step=args.step)
    if args.json:
        for row in inspection:
            keys = "position", "step", "source", "length", "input_ids", "position_ids", "targets"
            print(json.dumps({key: getattr(row, key) for key in keys}))
        for note in inspection.notes:
            say(note)
        return

    coloured = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or os.environ.get("FORCE_COLOR"))
    mark = _GREEN if coloured else _BRACKETS
    for row in inspection:
        _show(row, mark)
    shown = f"{inspection.rows:,} of {inspection.rows_per_epoch:,} rows"
    if args.step or inspection.rows > inspection.rows_per_epoch:
        shown = f"{inspection.rows:,} rows" + (f" in step {args.step}" if args.step else "")
    print(f"{shown}. {mark.format('This')} is trained.")
    for note in inspection.notes:
        print(_printable(note))


def _show(row: "InspectedRow", mark: str) -> None:
    from samestep.data.rows import IGNORE

    trained = sum(target != IGNORE for target in row.targets)
    padding = len(row.input_ids) - row.length
    counts = f"{row.length:,} tokens, {trained:,} trained, {padding:,} padding"
    print(_printable(f"=== row {row.position} ({row.source}): {counts}"))

    for number, example in enumerate(row.examples()):
        if number:
            print("---")
        text = "".join(
            (mark if is_trained else "{}").format(_printable(part)) for part, is_trained in example
        )
        print(text.rstrip("\n"))
    print()


def _printable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _count(word: str) -> int | None:
    if word != "all" and not word.isdecimal():
        raise argparse.ArgumentTypeError(f"should be a whole number or all, not {word}")
    return None if word == "all" else int(word)
