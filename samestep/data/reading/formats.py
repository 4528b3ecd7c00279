"""Which format a file is in, and its records or documents."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from samestep.data.reading.file import COMPRESSED_SUFFIXES, File
from samestep.data.reading.json_records import json_records
from samestep.data.reading.parquet_records import MAGIC, parquet_records
from samestep.data.reading.record import TEXT_FIELD, OnMalformed, Record, field_name, refuse
from samestep.data.reading.table_records import table_records
from samestep.data.reading.text import read_text
from samestep.errors import InputError

_FORMATS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "table"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_records(
    path: str | os.PathLike[str], *, on_malformed: OnMalformed | None = None
) -> Iterator[Record]:
    """A file's records, in order. One that is malformed is refused, or else passed to `on_malformed`."""
    return records_of(_local(path), on_malformed or refuse, None)


def read_documents(path: str | os.PathLike[str], field: str | None = None) -> Iterator[Iterable[str]]:
    """A text file as one document, or `field` of each record. A document is pieces of text, perhaps none."""
    file = _local(path)
    if holds_records(file.name) or _looks_like_records(file, field):
        yield from documents_in(records_of(file, refuse, field or TEXT_FIELD), field)
    else:
        yield read_text(file)


def documents_in(records: Iterable[Record], field: str | None) -> Iterator[Iterable[str]]:
    return ([text] if (text := record.text(field)) else [] for record in records)


def records_of(file: File, on_malformed: OnMalformed, field: str | None) -> Iterator[Record]:
    """If only one `field` is wanted, the others may be left out."""
    named = _FORMATS.get(_suffix(file.name))
    if named == "parquet" or _is_parquet(file):
        yield from parquet_records(file, field)
    elif named == "json" or _OPENS_JSON.match(next(read_text(file), "")):
        yield from json_records(file, on_malformed)
    elif named == "table":
        yield from table_records(file, on_malformed, field)
    else:
        raise InputError(
            f"{file.name}: plain text, where records are needed. Give JSON, JSONL, Parquet, or a table named "
            ".csv or .tsv."
        )


def holds_records(name: str) -> bool:
    """Whether a file's name says that it holds records."""
    return _suffix(name) in _FORMATS


def _looks_like_records(file: File, field: str | None) -> bool:
    """Files such as `part-00000` hold records too. One named .txt is text, unless a field is asked for."""
    if _is_parquet(file):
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


def _is_parquet(file: File) -> bool:
    return next(file.blocks(), b"").startswith(MAGIC + b"\x15")  # the magic, then a page's first byte


def _suffix(name: str) -> str:
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix


def _local(path: str | os.PathLike[str]) -> File:
    return File(os.fspath(path), lambda: Path(path).open("rb"))
