"""Parquet records, a few at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

from samestep.data.reading.file import BLOCK_BYTES, File
from samestep.data.reading.record import MAX_RECORD_CHARS, Record, field_name, too_long
from samestep.errors import InputError, first_line

MAGIC = b"PAR1"
_BATCH_ROWS = 64


def parquet_records(file: File, field: str | None) -> Iterator[Record]:
    """With a `field` that the file has, only that column is read."""
    import pyarrow
    import pyarrow.parquet

    count = 0
    with _seekable(file) as stream:
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False)
            wanted = [
                name for name in table.schema_arrow.names if field and field_name(name) == field_name(field)
            ]
            for batch in table.iter_batches(_BATCH_ROWS, columns=wanted or None, use_threads=False):
                for values in batch.to_pylist():
                    count += 1
                    where = f"{file.name}, row {count}"
                    if any(
                        isinstance(text, str) and len(text) > MAX_RECORD_CHARS for text in values.values()
                    ):
                        raise too_long(where)
                    yield Record.of(values, where)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise InputError(
                f"{file.name}: not a whole Parquet file ({first_line(error)}). Copy or download it again."
            ) from None


@contextmanager
def _seekable(file: File) -> Iterator[IO[bytes]]:
    """Parquet's index is at its end, so a file that was compressed whole is unpacked to disk first."""
    with file.open() as stream:
        if stream.read(len(MAGIC)) == MAGIC:
            yield stream
            return
    with TemporaryFile() as unpacked:
        unpacked.writelines(file.blocks())
        yield unpacked
