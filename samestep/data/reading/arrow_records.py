"""Parquet files, and Arrow's as `datasets` and Feather write them, a few rows at a time."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Any

from samestep.data.reading.file import BLOCK_BYTES, File
from samestep.data.reading.record import MAX_RECORD_CHARS, Record, field_name, too_long
from samestep.errors import InputError, first_line

if TYPE_CHECKING:
    import pyarrow

FILE_MAGIC = b"ARROW1\0\0"
STREAM_MAGIC = b"\xff\xff\xff\xff"
BATCH_ROWS = 64
_JSON = "extension<arrow.json>"

MAGIC = b"PAR1"
# A page is unpacked whole, and can be all of a row group. Only the group's size is known beforehand.
_LARGE_BYTES = 3 * MAX_RECORD_CHARS
_LARGEST_PADDING_BYTES = 5 * MAX_RECORD_CHARS
_PADDING_RATIO = 200  # of compression; text reaches about 5
_BATCH_BYTES = 1 << 27


def arrow_records(file: File, field: str | None) -> Iterator[Record]:
    """With a `field` that the file has, only that column is converted."""
    import pyarrow

    count = 0
    with seekable(file, FILE_MAGIC, STREAM_MAGIC) as stream:
        try:
            for batch in _batches(stream):
                batch = batch.select(columns_for(field, batch.schema) or range(batch.num_columns))
                batch.validate(full=True)  # the reader trusts the file's offsets
                for start in range(0, len(batch), BATCH_ROWS):
                    for values in rows_of(batch.slice(start, BATCH_ROWS), file.name, count):
                        count += 1
                        yield Record.of(values, f"{file.name}, row {count}")
        except (pyarrow.ArrowException, OSError, EOFError, UnicodeDecodeError) as error:
            raise InputError(
                f"{file.name}: not a whole Arrow file ({first_line(error)}). Copy or download it again."
            ) from None


def columns_for(field: str | None, schema: "pyarrow.Schema") -> list[str]:
    """Empty if all are needed."""
    return [name for name in schema.names if field and field_name(name) == field_name(field)]


def rows_of(batch: "pyarrow.RecordBatch", name: str, before: int) -> Iterator[dict[str, Any]]:
    """The rows that follow `before` others. They are measured before Python is given a copy."""
    if sum(map(_size, batch.columns)) > MAX_RECORD_CHARS:
        if len(batch) == 1:
            raise too_long(f"{name}, row {before + 1}")
        for at in range(len(batch)):
            yield from rows_of(batch.slice(at, 1), name, before + at)
        return

    encoded = [column for column in batch.schema if _JSON in str(column.type)]
    try:
        rows = [
            values | {column.name: _parsed(values[column.name], column.type) for column in encoded}
            for values in batch.to_pylist()
        ]
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{name}, rows {before + 1} to {before + len(batch)}: a cell is not of its column's type "
            f"({first_line(error)}). Write the file again."
        ) from None
    yield from rows


@contextmanager
def seekable(file: File, *magics: bytes) -> Iterator[IO[bytes]]:
    """An index comes at a file's end, so one that was compressed whole is unpacked to disk first."""
    with file.open() as stream:
        if stream.read(8).startswith(magics):
            stream.seek(0)
            yield stream
            return
    with TemporaryFile() as unpacked:
        unpacked.writelines(file.blocks())
        unpacked.seek(0)
        yield unpacked


def _batches(stream: IO[bytes]) -> Iterator["pyarrow.RecordBatch"]:
    from pyarrow import ipc

    indexed = stream.read(len(FILE_MAGIC)) == FILE_MAGIC
    if indexed:
        reader = ipc.open_file(stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
        return

    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    while not size or stream.tell() < size:  # files joined by `cat` are streams one after another
        yield from ipc.open_stream(stream)
        # The reader takes a stream that is cut between two batches for a whole one.
        stream.seek(-8, os.SEEK_CUR)
        if stream.read(8) != STREAM_MAGIC + bytes(4):
            raise EOFError("it lacks the mark that ends a stream")


def _size(array: "pyarrow.Array") -> int:
    """Characters of text, bytes of binary cells, and one for any other value."""
    import pyarrow
    from pyarrow import compute, types

    if isinstance(array, pyarrow.ExtensionArray):
        return _size(array.storage)
    if str(array.type) == "string_view":  # Polars writes these
        return _size(array.cast(pyarrow.large_string()))
    if types.is_struct(array.type):
        return sum(map(_size, array.flatten()))
    if types.is_map(array.type):
        return _size(array.cast(pyarrow.list_(array.type.field(0))))
    if types.is_list(array.type) or types.is_large_list(array.type):
        # `flatten` fails on lists of an extension type when all are empty.
        first, last = (array.offsets[at].as_py() for at in (0, -1)) if len(array) else (0, 0)
        return _size(array.values[first:last])
    if hasattr(array, "flatten"):
        return _size(array.flatten())

    cells = array.dictionary if types.is_dictionary(array.type) else array
    if types.is_string(cells.type) or types.is_large_string(cells.type):
        lengths = compute.utf8_length(cells)
    elif types.is_binary(cells.type) or types.is_large_binary(cells.type):
        lengths = compute.binary_length(cells)
    else:
        return len(array)
    return compute.sum(lengths if cells is array else lengths.take(array.indices)).as_py() or 0


def _parsed(value: Any, kind: "pyarrow.DataType") -> Any:
    """`datasets` stores values whose type varies from record to record as JSON text."""
    if value is None or _JSON not in str(kind):
        return value
    if isinstance(value, dict):
        return {part.name: _parsed(value[part.name], part.type) for part in kind}
    if isinstance(value, list):
        return [_parsed(item, kind.field(0).type) for item in value]
    return json.loads(value) if isinstance(value, str) else value


def parquet_records(file: File, field: str | None) -> Iterator[Record]:
    """With a `field` that the file has, only that column is read."""
    import pyarrow

    with seekable(file, MAGIC) as stream:
        try:
            table = open_parquet(stream)
            rows = parquet_rows(table, columns_for(field, table.schema_arrow), file.name)
            for count, values in enumerate(rows, start=1):
                yield Record.of(values, f"{file.name}, row {count}")
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{file.name}: not a whole Parquet file ({first_line(error)}). Copy or download it again."
            ) from None


def open_parquet(stream: IO[bytes]) -> Any:
    """Reads the file's index, and nothing ahead of the rows that are asked for."""
    from pyarrow.parquet import ParquetFile

    index = ParquetFile(stream).metadata
    lists = [leaf for leaf in range(index.num_columns) if index.schema.column(leaf).max_repetition_level]
    groups = map(index.row_group, range(index.num_row_groups))
    # One row's list can name a large cell many times over, so such cells are not spelt out until measured.
    repeated = {
        chunk.path_in_schema
        for group in groups
        for chunk in map(group.column, lists)
        if _row_bytes(chunk, group.num_rows) > _BATCH_BYTES and _is_padding([chunk])
    }
    return ParquetFile(
        stream, metadata=index, read_dictionary=sorted(repeated), buffer_size=BLOCK_BYTES, pre_buffer=False
    )


def parquet_rows(table: Any, columns: list[str], name: str, skip: int = 0) -> Iterator[dict[str, Any]]:
    """The rows after the first `skip`. The row groups before them are not read. No `columns` means all."""
    paths = [f"{table.schema.column(leaf).path}." for leaf in range(table.metadata.num_columns)]
    starts = tuple(f"{column}." for column in columns)
    leaves = [leaf for leaf, path in enumerate(paths) if not starts or path.startswith(starts)]

    before = 0
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        if before + group.num_rows <= max(skip, before):
            before += group.num_rows
            continue

        chunks = [group.column(leaf) for leaf in leaves]
        _refuse_oversized(chunks, group.num_rows, f"{name}, rows {before + 1} to {before + group.num_rows}")
        fitting = _BATCH_BYTES // max(1, sum(_row_bytes(chunk, group.num_rows) for chunk in chunks))
        rows = max(1, min(BATCH_ROWS, fitting))
        for batch in table.iter_batches(rows, [number], columns or None, use_threads=False):
            passed = min(len(batch), max(0, skip - before))
            yield from rows_of(batch.slice(passed), name, before + passed)
            before += len(batch)


def _refuse_oversized(chunks: list[Any], rows: int, where: str) -> None:
    """From the index alone, where unpacking the rows to measure them would take gigabytes."""
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    values = sum(chunk.num_values for chunk in chunks)
    if size > max(_LARGE_BYTES, rows * MAX_RECORD_CHARS) or values > rows * MAX_RECORD_CHARS:
        raise too_long(where)

    if size > _LARGEST_PADDING_BYTES and _is_padding(chunks):
        raise InputError(
            f"{where}: these take little room, but unpack to {size:,} bytes. Look for a record of over "
            f"{MAX_RECORD_CHARS:,} characters, or write the file with smaller row groups."
        )


def _is_padding(chunks: list[Any]) -> bool:
    return (
        sum(chunk.total_uncompressed_size - _PADDING_RATIO * chunk.total_compressed_size for chunk in chunks)
        > 0
    )


def _row_bytes(chunk: Any, rows: int) -> int:
    """About the most that one row takes of a column. Each of its strings may be all of the dictionary."""
    size, dictionary = chunk.total_uncompressed_size, 0
    if chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY":
        packed = chunk.data_page_offset - chunk.dictionary_page_offset
        dictionary = packed * size // max(1, chunk.total_compressed_size)
    return max(size, dictionary * chunk.num_values) // max(1, rows)
