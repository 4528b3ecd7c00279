"""Hold a conversation with a tuned model.

Each line of input, typed or piped, is a message. /clear forgets the history; /exit or Ctrl-D ends.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from samestep.cli._arguments import add_model, add_sampling, keywords, show
from samestep.console import say, warn
from samestep.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_sampling(parser)


def run(args: argparse.Namespace) -> None:
    from samestep.inference.generate import chat

    conversation = chat(**keywords(args))
    interactive = sys.stdin.isatty()

    for line in _typed() if interactive else _piped():
        match line.strip():
            case "/exit":
                return
            case "/clear":
                conversation.clear()
            case message if message:
                with _forgiving() if interactive else contextlib.nullcontext():
                    conversation.reply(message, on_text=show)
                print(flush=True)


@contextlib.contextmanager
def _forgiving() -> Iterator[None]:
    """At a keyboard, Ctrl-C or a refused message costs that exchange and not the conversation."""
    try:
        yield
    except KeyboardInterrupt:
        pass
    except InputError as error:
        warn(str(error))


def _piped() -> Iterator[str]:
    from samestep.config.decoding import decode
    from samestep.data.reading.file import split_lines

    name = "standard input"
    return split_lines(decode(sys.stdin.buffer, name), name)


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives `input` line editing and a history

    say("Ctrl-C cuts a reply short, /clear forgets the history, and /exit or Ctrl-D ends.")
    with contextlib.suppress(EOFError):
        while True:
            print()
            # A Ctrl-C meant for a reply that has just ended should not cost the conversation.
            with contextlib.suppress(KeyboardInterrupt):
                yield input("> ")
    print()
