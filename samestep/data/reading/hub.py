"""Data sets on the Hub, streamed through `datasets`. A folder laid out like one stands for it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from samestep.config.data import Source
from samestep.data.fingerprints import fingerprint_of
from samestep.data.reading.arrow_records import columns_for, open_parquet, parquet_rows
from samestep.data.reading.file import File
from samestep.data.reading.finding import content_hash, find_files
from samestep.data.reading.formats import documents_in, holds_records, records_of
from samestep.data.reading.record import TEXT_FIELD, OnMalformed, Record, refuse
from samestep.errors import InputError, first_line
from samestep.files import cache_folder, refuse_url, write_json

_COMMITS = "hub-commits-v1"
# Of a Parquet file. The Hub limits the requests in five minutes, and many files are read at once.
REQUEST_BYTES = 1 << 24
_TEXT_TYPES = ("string", "large_string")


def hub_records(
    source: Source, *, skip: int = 0, on_malformed: OnMalformed | None = None
) -> Iterator[Record]:
    """The records of a split, after the first `skip`."""
    return HubSplit(source).records(skip, on_malformed or refuse, None)


def hub_documents(source: Source, *, skip: int = 0) -> Iterator[Iterable[str]]:
    """A document for each record after the first `skip`, as `read_documents` gives them."""
    return documents_in(HubSplit(source).records(skip, refuse, source.field or TEXT_FIELD), source.field)


def hub_identity(source: Source) -> str:
    """Changes whenever the records may have. Offline, it is what it was when the Hub last answered."""
    hub = str(source.hub)
    if Path(hub).is_dir():
        files = find_files(hub) + list(Path(hub).glob("README.md"))  # the card says what each split holds
        version: Any = sorted({(file.relative_to(hub).as_posix(), content_hash(file)) for file in files})
    else:
        version = [hub, _commit(hub, source.revision)]
    return fingerprint_of(version, source.name, source.split or "train")


class HubSplit:
    """A split at one commit, to read whole or file by file. Another process can be sent it."""

    def __init__(self, source: Source) -> None:
        import datasets

        self.name, self._split, self._field = str(source.hub), source.split or "train", source.field
        self._encoding, self._expected = source.encoding, list(source.fields.values())
        revision = None if Path(self.name).is_dir() else _commit(self.name, source.revision)
        with _explained(self.name):
            self._builder = datasets.load_dataset_builder(self.name, source.name, revision=revision)

        files = self._builder.config.data_files or {}
        if files and self._split not in files:
            raise InputError(
                f"{self.name}: has no split `{self._split}`. Set `split` to one of "
                f"{', '.join(map(str, files))}."
            )
        self._urls = list(files.get(self._split, []))

        # `datasets` would guess types in these, turning 007 into 7.0 and a date into a datetime.
        self._is_plain = _is_plain(self._builder) and all(map(holds_records, self._urls))
        self._is_parquet = _is_parquet(self._builder) and all(url.endswith(".parquet") for url in self._urls)
        if source.encoding and not self._is_plain:
            raise InputError(
                f"{self.name}: `encoding` is for plain JSON and CSV files, and this data set is read as its "
                "card says. Leave it out, or download the files and give their `path`."
            )

    @cached_property
    def files(self) -> int:
        with _explained(self.name):
            return len(self._urls) if self._is_plain or self._is_parquet else self._stream.num_shards

    def records(self, skip: int, on_malformed: OnMalformed, field: str | None) -> Iterator[Record]:
        with _explained(self.name):
            if self._is_plain:
                files = (self._plain(url, on_malformed, field) for url in self._urls)
                yield from islice(chain.from_iterable(files), skip, None)
            elif self._is_parquet:
                rows = chain.from_iterable(self._rows(file, 0, field) for file in range(self.files))
                yield from self._numbered(islice(rows, skip, None), skip)
            else:
                yield from self._numbered(islice(self._stream, skip, None), skip)

    def documents(self, file: int, skip: int, earlier: int) -> Iterator[Iterable[str]]:
        """One file's, after its first `skip`. Messages count the `earlier` files' records too."""
        field = self._field or TEXT_FIELD
        with _explained(self.name):
            records: Iterator[Record]
            if self._is_plain:
                records = islice(self._plain(self._urls[file], refuse, field), skip, None)
            else:
                records = self._numbered(self._rows(file, skip, field), earlier + skip)
            yield from documents_in(records, self._field)

    def locate(self, record: int) -> tuple[int, int]:
        """The file that holds a record, and the number of records before that file."""
        earlier = 0
        for file in range(self.files - 1):
            if self._is_parquet:
                with _explained(self.name), self._parquet(file) as table:
                    held = table.metadata.num_rows
            else:
                held = sum(1 for _ in islice(self.documents(file, 0, earlier), record - earlier + 1))
            if earlier + held > record:
                return file, earlier
            earlier += held
        return self.files - 1, earlier

    @cached_property
    def _stream(self) -> Any:
        return self._builder.as_streaming_dataset(self._split)

    @cached_property
    def _schema(self) -> Any:
        """What `datasets` casts every Parquet file to: the card's types, or else the first file's."""
        if declared := self._builder.info.features:
            return declared.arrow_schema
        with self._parquet(0) as table:
            return table.schema_arrow

    def _plain(self, url: str, on_malformed: OnMalformed, field: str | None) -> Iterator[Record]:
        return records_of(replace(_file(url), encoding=self._encoding), on_malformed, field, self._expected)

    def _rows(self, file: int, skip: int, field: str | None) -> Iterator[dict[str, Any]]:
        """`datasets` decodes every column and downloads what it skips, so it reads only what needs a cast."""
        if self._is_parquet:
            with self._parquet(file) as table:
                columns = columns_for(field, table.schema_arrow)
                is_text = len(columns) == 1 and str(table.schema_arrow.field(*columns).type) in _TEXT_TYPES
                if is_text or self._schema.equals(table.schema_arrow):
                    yield from parquet_rows(table, columns, self._urls[file], skip)
                    return
        yield from islice(self._stream.shard(self.files, file), skip, None)

    @contextmanager
    def _parquet(self, file: int) -> Iterator[Any]:
        with _file(self._urls[file], block_size=REQUEST_BYTES).opener() as stream:
            yield open_parquet(stream)

    def _numbered(self, rows: Iterable[dict[str, Any]], earlier: int) -> Iterator[Record]:
        for number, values in enumerate(rows, start=earlier + 1):
            yield Record.of(values, f"{self.name}, {self._split} record {number}")


def _is_plain(builder: Any) -> bool:
    """Whether the data set is JSON or CSV files, and its card asks for no special way to read them."""
    options = ("field", "names", "column_names", "skiprows")
    return builder.name in ("json", "csv") and not any(getattr(builder.config, key, None) for key in options)


def _is_parquet(builder: Any) -> bool:
    """Whether the data set is Parquet files, and its card asks for all that they hold."""
    options = vars(builder.config)
    leaves_out = (
        options.get("columns") or options.get("filters") or options.get("on_bad_files", "error") != "error"
    )
    return builder.name == "parquet" and not leaves_out


def _file(url: str, **options: int) -> File:
    from datasets.utils.file_utils import xopen  # it retries a dropped connection

    return File(url, partial(xopen, url, "rb", **options))


@cache
def _commit(hub: str, revision: str | None) -> str:
    """Asked once, so that all of one preparation reads one version."""
    from huggingface_hub import HfApi

    refuse_url(hub, "hub")
    note = cache_folder() / _COMMITS / f"{fingerprint_of(hub, revision)}.json"
    try:
        with _explained(hub):
            commit = str(HfApi().dataset_info(hub, revision=revision, timeout=30).sha)
    except InputError:
        with suppress(OSError, ValueError):
            return json.loads(note.read_bytes())
        raise

    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        write_json(note, commit)
    return commit


@contextmanager
def _explained(hub: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # `datasets`, Arrow, the Hub and its HTTP client share no base class
        raise InputError(
            f"{hub}: cannot read this data set ({first_line(error)}). Check `hub`, `name`, `revision` and "
            "the connection; a gated or private one needs `hf auth login`."
        ) from None
