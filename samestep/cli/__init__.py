"""The command line: arguments in, tables and exit codes out.

A command is a module here with a docstring (its help), `add_arguments(parser)` and `run(args)`, which
returns an exit status or None. It imports its work inside `run`, so that `--help` answers at once.
"""

import argparse
import io
import os
import pkgutil
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import NoReturn

from samestep import __version__
from samestep.cli._arguments import names_recipe, parse_with_overrides
from samestep.console import PrintableStream, is_main_process, quiet_libraries
from samestep.errors import InputError, TrainingError, printable

FAILED = 1
REFUSED = 2
STOPPED = 75
INTERRUPTED = 130

# Their output is all their work, so they are done when its reader, such as `head`, has seen enough.
_ONLY_PRINT = ("chat", "compare", "eval", "generate", "inspect", "plan", "recipes")
# Into a file or a pipe, they write the model's text exactly.
_WRITE_TEXT = ("chat", "generate")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    quiet_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes what a terminal's encoding lacks

    # `inspect` has colours of its own to put around the text that it has made printable.
    as_written = args.command == "inspect" or (args.command in _WRITE_TEXT and not sys.stdout.isatty())
    try:
        with redirect_stdout(sys.stdout if as_written else PrintableStream(sys.stdout)):
            status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except InputError as error:
        _report(error)
        return REFUSED
    except TrainingError as error:
        _report(error)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        if args.command not in _ONLY_PRINT:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def train_script(default_recipe: str) -> int:
    """`samestep train` with this script's arguments, and `default_recipe` if they name none."""
    words = sys.argv[1:]
    named = names_recipe([word for word in words if not word.startswith("--")])
    return main(["train", *words] if named else ["train", default_recipe, *words])


def _parse(words: list[str]) -> argparse.Namespace:
    """Only the command that is named gets its arguments, since some take theirs from the typed recipe."""
    parser = _Parser(prog="samestep", description="Train Hugging Face language models.")
    parser.add_argument("--version", action="version", version=f"samestep {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("_"):
            continue
        module = import_module(f"{__name__}.{found.name}")
        name = found.name.rstrip("_").replace("_", "-")
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.splitlines()[0], description=about)
        if words[:1] == [name]:
            module.add_arguments(command)
            command.set_defaults(command=name, run=module.run)

    if not words or words[0] not in commands.choices:
        parser.parse_args(words)  # answers --help and --version, and refuses an unknown command
        parser.error("the command comes first")
    command = commands.choices[words[0]]
    if command.get_default("takes_recipe"):
        return parse_with_overrides(command, words[1:])
    return command.parse_intermixed_args(words[1:])


def _report(error: Exception) -> None:
    if not is_main_process():
        # Usually the main process has the same error, and the launcher ends this one once that is printed.
        time.sleep(20)
    print(f"error: {error}", file=sys.stderr)
