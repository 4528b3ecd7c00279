"""The errors that are told to the user as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, key or argument cannot be used. The message says which, why, and what to do."""


class TrainingError(RuntimeError):
    """A run could not go on. Its earlier checkpoints are intact."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest of `known`, with a leading space; empty when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in a message."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
