"""Which format a file is in, and its records or documents."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath

from samestep.data.reading.arrow_records import (
    FILE_MAGIC,
    MAGIC,
    STREAM_MAGIC,
    arrow_records,
    parquet_records,
)
from samestep.data.reading.file import COMPRESSED_SUFFIXES, File, read_text
from samestep.data.reading.json_records import json_records
from samestep.data.reading.record import TEXT_FIELD, OnMalformed, Record, field_name, refuse
from samestep.data.reading.table_records import table_records
from samestep.errors import InputError

_FORMATS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
}
# Parquet's is followed by a page's first byte.
_MAGICS = {MAGIC + b"\x15": "parquet", FILE_MAGIC: "arrow", STREAM_MAGIC: "arrow"}
_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_records(
    path: str | os.PathLike[str],
    *,
    on_malformed: OnMalformed | None = None,
    encoding: str | None = None,
    expected: Collection[str] = (),
) -> Iterator[Record]:
    """A file's records, in order. One that is malformed is refused, or else passed to `on_malformed`.

    Fields that are `expected` help to tell a table's header from a title above it.
    """
    return records_of(_local(path, encoding), on_malformed or refuse, None, expected)


def read_documents(
    path: str | os.PathLike[str], field: str | None = None, *, encoding: str | None = None
) -> Iterator[Iterable[str]]:
    """A text file as one document, or `field` of each record. A document is pieces of text, perhaps none."""
    file = _local(path, encoding)
    if holds_records(file.name) or _looks_like_records(file, field):
        yield from documents_in(records_of(file, refuse, field or TEXT_FIELD), field)
    else:
        yield read_text(file)


def documents_in(records: Iterable[Record], field: str | None) -> Iterator[Iterable[str]]:
    return ([text] if (text := record.text(field)) else [] for record in records)


def records_of(
    file: File, on_malformed: OnMalformed, field: str | None, expected: Collection[str] = ()
) -> Iterator[Record]:
    """If only one `field` is wanted, the others may be left out."""
    named = _binary_format(file) or _FORMATS.get(_suffix(file.name))
    if named == "parquet":
        yield from parquet_records(file, field)
    elif named == "arrow":
        yield from arrow_records(file, field)
    elif named == "json" or _OPENS_JSON.match(next(read_text(file), "")):
        yield from json_records(file, on_malformed)
    elif named == "table":
        yield from table_records(file, on_malformed, [field] if field else expected)
    else:
        raise InputError(
            f"{file.name}: plain text, where records are needed. Give JSON, JSONL, Parquet, Arrow, or a "
            "table named .csv or .tsv."
        )


def holds_records(name: str) -> bool:
    """Whether a file's name says that it holds records."""
    return _suffix(name) in _FORMATS


def _looks_like_records(file: File, field: str | None) -> bool:
    """Files such as `part-00000` hold records too. One named .txt is text, unless a field is asked for."""
    if _binary_format(file):
        return True
    if _suffix(file.name) == ".txt" and not field:
        return False

    start = next(read_text(file), "")
    if not _OPENS_JSON.match(start):
        return False
    try:
        first, _ = json.JSONDecoder().raw_decode(start, start.index("{"))
    except (ValueError, RecursionError):
        return False
    return field_name(field or TEXT_FIELD) in map(field_name, first)


def _binary_format(file: File) -> str | None:
    start = next(file.blocks(), b"")
    return next((name for magic, name in _MAGICS.items() if start.startswith(magic)), None)


def _suffix(name: str) -> str:
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix


def _local(path: str | os.PathLike[str], encoding: str | None) -> File:
    return File(os.fspath(path), lambda: Path(path).open("rb"), encoding)
