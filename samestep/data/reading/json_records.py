"""JSON records: one a line, in an array, or indented one after another. The content says which."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from samestep.data.reading.file import File
from samestep.data.reading.record import (
    MAX_DEPTH,
    MAX_RECORD_CHARS,
    MalformedRecord,
    OnMalformed,
    Record,
    too_long,
)
from samestep.data.reading.text import read_text, split_lines
from samestep.errors import InputError

_DECODER = json.JSONDecoder(strict=False)  # a bare tab in a string can mean only itself
_BLANK = " \t\r\n\ufeff\x1a"  # files joined by `cat` or `copy` keep their marks
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_INDENTED = re.compile(r"\{[ \t]*\n|[^\n]*[,\[{][ \t]*\n\s*[^{\s]|[^\n]*\[[ \t]*\n")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep. Flatten or remove the record."


def json_records(file: File, on_malformed: OnMalformed) -> Iterator[Record]:
    pieces = read_text(file)
    first = next(pieces, "")
    start, pieces = first.lstrip(_BLANK), chain([first], pieces)

    if start.startswith("["):
        values = _in_arrays(_Cursor(pieces, file.name))
    elif start.startswith("{") and _INDENTED.match(start):
        values = _in_sequence(_Cursor(pieces, file.name))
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


def _in_sequence(cursor: "_Cursor") -> Values:
    while cursor.peek():
        where = cursor.where
        yield *cursor.value(), where
        cursor.take(",")


def _in_arrays(cursor: "_Cursor") -> Values:
    cursor.take("[")
    count = 0
    while not cursor.take("]"):
        if not cursor.peek():
            raise InputError(
                f"{cursor.where}: the file ends before its array does. Copy or download it again."
            )
        count += 1
        where = f"{cursor.where}, record {count}"
        yield *cursor.value(), where
        if not cursor.take(",") and cursor.peek() not in "]":
            raise InputError(f"{cursor.where}: not valid JSON: a comma or ] should follow record {count}.")

    if cursor.peek():
        raise InputError(
            f"{cursor.where}: more follows the end of the array. A file holds one array of objects, or an "
            'object on each line, such as {"messages": [...]}.'
        )


class _Cursor:
    """A place in text that is read only as far as needed."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces = pieces
        self._name = name
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Move to the next character that is not blank. Empty at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> tuple[Any, str]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError):
                    unfinished = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                    if unfinished and self._read_more():
                        continue
                    self._move(error.pos)
                raise InputError(f"{self.where}: {_problem(error)}") from None

            if end - self._at > MAX_RECORD_CHARS:
                raise too_long(self.where)
            if end < len(self._text) or not self._read_more():  # a number may go on
                source = self._text[self._at : end]
                self._move(end)
                return value, source

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double what is held, so that a long record is parsed only a few times."""
        held = len(self._text) - self._at
        if held > MAX_RECORD_CHARS:
            raise too_long(self.where)

        more, size = [], 0
        for piece in self._pieces:
            more.append(piece)
            if (size := size + len(piece)) > min(held, MAX_RECORD_CHARS - held):
                break
        if more:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)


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
