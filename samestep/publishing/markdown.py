"""Markdown in which any text stays text. Code is the one place where no renderer reads markup."""

import re
from collections.abc import Iterable, Sequence

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def code(text: str) -> str:
    """A code span, on one line."""
    text = " ".join(_printable(text).split())
    ticks = _more_backticks_than(text, at_least=1)
    return f"{ticks} {text} {ticks}" if "`" in text or not text else f"{ticks}{text}{ticks}"


def block(text: str, language: str = "text") -> str:
    fence = _more_backticks_than(text, at_least=3)
    lines = _printable(text).removesuffix("\n")
    return f"{fence}{language}\n{lines}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    # A bar ends a cell even inside code, and renderers disagree on how to escape one after a backslash.
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "¦") for cell in line) + " |" for line in lines)


def _printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))


def _more_backticks_than(text: str, *, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
