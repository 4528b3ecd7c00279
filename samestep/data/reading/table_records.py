"""CSV and TSV records. Every cell stays the text it was."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from samestep.config.decoding import warn_once
from samestep.data.reading.file import File, read_text, split_lines
from samestep.data.reading.record import (
    MAX_RECORD_CHARS,
    MalformedRecord,
    OnMalformed,
    Record,
    field_name,
    too_long,
)
from samestep.errors import InputError

_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 20
# Fields of the records that samestep reads. They tell a header from a title.
_KNOWN_FIELDS = {
    *("instruction", "input", "output", "context", "prompt", "completion", "response", "question", "answer"),
    *("messages", "conversations", "instances", "system", "tools", "text", "id", "ctx", "endings", "label"),
}
# A row that has both of a pair is a header even below a few rows of notes that are as wide as the table.
_PAIRS = [
    {prompt, reply} for prompt in ("instruction", "prompt") for reply in ("output", "completion", "response")
]
_NOTE_ROWS = 4
# A cell of a title or of a note on the file, which a column's name is not: a comment, a label, a number.
_NO_NAME = re.compile(r"\s*(#.|\d).*|.*:\s*", re.DOTALL)


class _Header(NamedTuple):
    row: int  # blank ones count
    delimiter: str
    cells: list[str]
    below: list[list[str]]  # a few rows, none blank


def table_records(file: File, on_malformed: OnMalformed, expected: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARS))
    pieces = read_text(file)
    start = next(pieces, "")
    if not (header := _find_header(start, expected)):
        if start.strip(_DELIMITERS + ' \n"'):
            raise InputError(
                f"{file.name}: no header in the first {_SAMPLE_ROWS} rows. Name the columns in the first."
            )
        return

    lines = _Lines(split_lines(chain([start], pieces), file.name), file.name)
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=_is_spaced(header))

    try:
        if sum(map(_filled, islice(rows, header.row))):
            warn_once(
                f"{file.name}: the header is taken to be line {rows.line_num + 1}; what is above is left out."
            )
        where = lines.start_row()
        names = [field_name(cell) for cell in next(rows, [])]
    except csv.Error as error:
        raise _not_csv(f"{file.name}, line {rows.line_num}", error) from None
    if not any(names):
        raise InputError(f"{where}: the header names no column. Look for a stray quote in it, or above it.")
    if twice := next((name for name, count in Counter(names).items() if name and count > 1), None):
        raise InputError(f"{where}: two columns are named `{twice}`. Rename one.")

    width = max(at for at, name in enumerate(names, start=1) if name)
    rows = csv.reader(lines, rows.dialect, strict=True)
    while True:
        where = lines.start_row()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise _not_csv(where, error) from None

        if not _filled(cells) or (width > 1 and cells == header.cells):  # joined files repeat the header
            continue
        if len(cells) < width or _filled(cells[len(names) :]):
            problem = (
                f"{len(cells)} cells, but the header has {len(names)}. Add the missing ones, or put quotes "
                f"around a cell that holds {header.delimiter!r}."
            )
            on_malformed(MalformedRecord(where, problem))
        else:
            yield Record({name: cell for name, cell in zip(names, cells, strict=False) if name}, where, True)


def _not_csv(where: str, error: csv.Error) -> InputError:
    """After a stray quote nothing says where the next record starts, so it cannot be skipped."""
    return InputError(
        f"{where}: not valid CSV ({error}). Put quotes around a cell that holds quotes or line breaks, and "
        "double the quotes inside it."
    )


class _Lines:
    """Lines for the csv module, counted, and refused once a row outgrows the limit."""

    def __init__(self, lines: Iterator[str], name: str) -> None:
        self._lines = lines
        self._name = name
        self._count = 0
        self.start_row()

    def start_row(self) -> str:
        self._where, self._size = f"{self._name}, line {self._count + 1}", 0
        return self._where

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = next(self._lines) + "\n"
        self._count += 1
        self._size += len(line)
        if self._size > MAX_RECORD_CHARS:
            raise too_long(self._where)
        return line


def _find_header(start: str, expected: Collection[str]) -> _Header | None:
    """The first row that names known fields, unless a table has begun above it.

    Else it is the first that is as full as those below it.
    """
    candidates = sorted(
        (header for delimiter in _DELIMITERS for header in _candidates(start, delimiter)),
        key=lambda header: (header.row, -_filled(header.cells)),
    )
    known = [
        header
        for header in candidates
        if _is_known(header.cells, expected)
        and (_has_all(header, expected) or not _is_in_a_table(header, candidates))
    ]
    # A title can be one of those words too.
    fitting = (header for header in known if _filled(header.cells) > 1 or _fits(header))
    full = (header for header in candidates if _filled(header.cells) > 1 and _fits(header))
    return next(chain(fitting, known, full, candidates), None)


def _is_known(cells: list[str], expected: Collection[str]) -> bool:
    """One such word could be a cell of data, unless it is a field that was asked for."""
    names = set(map(field_name, cells))
    return len(names & _KNOWN_FIELDS) > 1 or not names.isdisjoint(map(field_name, expected))


def _has_all(row: _Header, expected: Collection[str]) -> bool:
    """Whether a row near the top names all that a record needs, and that is more than one word."""
    names, needed = set(map(field_name, row.cells)), set(map(field_name, expected))
    return row.row <= _NOTE_ROWS and any(
        len(fields) > 1 and fields <= names for fields in ([needed] if needed else _PAIRS)
    )


def _is_in_a_table(row: _Header, candidates: list[_Header]) -> bool:
    """Whether a row above could head a table that holds this one, whatever words its cells are."""
    above = [other for other in candidates if other.row < row.row]
    filled = {other.row for other in candidates if other.delimiter == row.delimiter}
    if len({other.row for other in above}) == 1 and row.row - 1 not in filled and row.row + 1 in filled:
        return False  # a title, set off by a blank line

    def heads(other: _Header) -> bool:
        names = [cell for cell in other.cells if cell.strip()]
        if len(names) == 1:  # one word, with data between
            alone = other.delimiter == row.delimiter and other.row == min(filled) < row.row - 1
            return alone and len(names[0].split()) == 1 and _fits(other)
        is_prose = any(name.startswith(" ") for name in names[1:]) and not _is_spaced(other)
        is_note = is_prose or any(map(_NO_NAME.fullmatch, names))
        return _fits(other) and (not is_note or any(map(_NO_NAME.fullmatch, row.cells)))

    return any(map(heads, above))


def _candidates(start: str, delimiter: str) -> Iterator[_Header]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(islice(csv.reader(io.StringIO(start), delimiter=delimiter), _SAMPLE_ROWS))
    for at, cells in enumerate(rows):
        if _filled(cells):
            yield _Header(at, delimiter, cells, [row for row in rows[at + 1 :] if _filled(row)])


def _fits(header: _Header) -> bool:
    """Whether most rows below have the header's shape. One column may lack a name, as an index does."""
    named = _filled(header.cells) + (not header.cells[0].strip())
    alike = sum(len(row) >= named >= _filled(row) for row in header.below)
    return 2 * alike >= len(header.below)


def _is_spaced(header: _Header) -> bool:
    """Whether a space follows each delimiter, as typed by hand: all through the header, and mostly below."""
    below = [cell.startswith(" ") for row in header.below for cell in row[1:]]
    return all(cell.startswith(" ") for cell in header.cells[1:]) and 2 * sum(below) > len(below)


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
