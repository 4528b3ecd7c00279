"""The errors that are told to the user as one message, with no traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# What a terminal obeys instead of showing: control codes, and overrides of the text's direction. Halves of
# surrogate pairs, which stand for the stray bytes of a file's name, cannot be written at all.
_NOT_PRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With each control code but tab and line feed spelt out, as Python would."""
    return _NOT_PRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class _Message(Exception):
    """It quotes users' text, and may reach a terminal from any program that calls samestep."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(_Message, ValueError):
    """A file, key or argument cannot be used. The message says which, why, and what to do."""


class TrainingError(_Message, RuntimeError):
    """A run could not go on. Its earlier checkpoints are intact."""


@contextmanager
def prefixed(subject: str) -> Iterator[None]:
    """Open the message of an `InputError` from within with the key or file that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest of `known`, with a leading space; empty when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in a message."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
