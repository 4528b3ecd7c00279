"""JSON records: one a line, in an array, or indented one after another. The content says which."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from samestep.data.reading.file import File, read_text, split_lines
from samestep.data.reading.record import (
    MAX_DEPTH,
    MAX_RECORD_CHARS,
    MalformedRecord,
    OnMalformed,
    Record,
    too_long,
)
from samestep.errors import InputError

_DECODER = json.JSONDecoder(strict=False)  # a bare tab in a string can mean only itself
_BLANK = " \t\r\n\ufeff\x1a"  # files joined by `cat` or `copy` keep their marks
# What stands before the first item of an array, after any item, and after a value that is in no array.
_OPENING, _AFTER_ITEM, _AFTER_VALUE = (
    re.compile(f"[{_BLANK}]*(?P<mark>{mark})[{_BLANK}]*(?P<close>{close})[{_BLANK}]*")
    for mark, close in [(r"\[?", r"\]?"), (",?", r"\]?"), (",?", "")]
)
_INDENTED = re.compile(r"\{[ \t]*\n|[^\n]*[,\[{][ \t]*\n\s*[^{\s]|[^\n]*\[[ \t]*\n")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep. Flatten or remove the record."


def json_records(file: File, on_malformed: OnMalformed) -> Iterator[Record]:
    pieces = read_text(file)
    first = next(pieces, "")
    start, pieces = first.lstrip(_BLANK), chain([first], pieces)

    if start.startswith("["):
        values = _streamed(pieces, file.name, in_array=True)
    elif start.startswith("{") and _INDENTED.match(start):
        values = _streamed(pieces, file.name, in_array=False)
    else:
        values = _on_lines(pieces, file.name, on_malformed)

    for value, source, where in values:
        if not isinstance(value, dict):
            problem = f'a record is a JSON object, such as {{"text": ...}}, but this is {source:.60}.'
            on_malformed(MalformedRecord(where, problem))
        elif source.count("[") + source.count("{") > MAX_DEPTH and _too_deep(value):
            on_malformed(MalformedRecord(where, _TOO_DEEP))
        else:
            yield Record.of(_mended(value) if _ESCAPED_SURROGATE.search(source) else value, where)


Values = Iterator[tuple[Any, str, str]]  # a value, its source text, and where it is


def _on_lines(pieces: Iterator[str], name: str, on_malformed: OnMalformed) -> Values:
    for number, line in enumerate(split_lines(pieces, name), start=1):
        if not (source := line.strip(_BLANK)):
            continue
        where = f"{name}, line {number}"
        try:
            value = _DECODER.decode(source.removesuffix(","))
        except (ValueError, RecursionError) as error:
            on_malformed(MalformedRecord(where, _problem(error)))
        else:
            yield value, source, where


def _streamed(pieces: Iterator[str], name: str, *, in_array: bool) -> Values:
    """`json` parses a value at a time. Streaming parsers refuse or change NaN, tabs and half an emoji."""
    text, at, line, count = "", 0, 1, 0
    while True:
        gap = (_AFTER_VALUE if not in_array else _AFTER_ITEM if count else _OPENING).match(text, at)
        assert gap
        start = gap.end()
        first_line = line + text.count("\n", at, start)
        where = f"{name}, line {first_line}"

        value, end, error = _parse(text, start)
        if end - start > MAX_RECORD_CHARS or start - at > MAX_RECORD_CHARS:
            raise too_long(where)
        # What ends near the end of the text, such as a number or `tru`, may go on.
        if len(text) - end < 16 and (more := _more(pieces, len(text) - at)):
            text, at = "".join([text[at:], *more]), 0
            continue

        if start == len(text) and (gap["close"] or not in_array):
            return
        if in_array and (problem := _array_problem(gap, count)):
            raise InputError(f"{where}: {problem}")
        if error:
            below = text.count("\n", start, getattr(error, "pos", start))
            raise InputError(f"{name}, line {first_line + below}: {_problem(error)}")

        count += 1
        yield value, text[start:end], f"{where}, record {count}" if in_array else where
        at, line = end, first_line + text.count("\n", start, end)


def _parse(text: str, start: int) -> tuple[Any, int, Exception | None]:
    """A value, how far the parser read, and what stopped it."""
    try:
        return *_DECODER.raw_decode(text, start), None
    except json.JSONDecodeError as error:
        return None, len(text) if error.msg.startswith("Unterminated") else error.pos, error
    except (ValueError, RecursionError) as error:
        return None, start, error


def _more(pieces: Iterator[str], held: int) -> list[str]:
    """As much again as is held, so that a long record is parsed only a few times."""
    more, size = [], 0
    for piece in pieces:
        more.append(piece)
        if (size := size + len(piece)) > min(held, MAX_RECORD_CHARS - held):
            break
    return more


def _array_problem(gap: re.Match[str], count: int) -> str | None:
    if gap["close"]:
        return (
            "more follows the end of the array. A file holds one array of objects, or an object on each "
            'line, such as {"messages": [...]}.'
        )
    if gap.end() == len(gap.string):
        return "the file ends before its array does. Copy or download it again."
    return None if gap["mark"] else f"not valid JSON: a comma or ] should follow record {count}."


def _problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "holds a number of thousands of digits. Put it in quotes."
    found = error.doc[error.pos : error.pos + 30]
    place = f"at {found!r}" if found else "where the text ends"
    return f"not valid JSON: {error.msg.removesuffix(' at').lower()} {place}. Mend or remove the record."


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _mended(value: Any) -> Any:
    """Scraped text is often cut in the middle of an emoji, and no tokenizer takes the half."""
    if isinstance(value, dict):
        return {_mended(key): _mended(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_mended(item) for item in value]
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value
