"""Data sets on the Hub, streamed through `datasets`. A folder laid out like one stands for it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from samestep.config.data import Source
from samestep.data.fingerprints import fingerprint_of
from samestep.data.reading.file import File
from samestep.data.reading.finding import content_hash, find_files
from samestep.data.reading.formats import documents_in, holds_records, records_of
from samestep.data.reading.record import TEXT_FIELD, OnMalformed, Record, refuse
from samestep.errors import InputError, first_line
from samestep.files import cache_folder, write_json

_COMMITS = "hub-commits-v1"


def hub_records(
    source: Source, *, skip: int = 0, on_malformed: OnMalformed | None = None
) -> Iterator[Record]:
    """The records of a split, after the first `skip`."""
    return _records(source, skip, on_malformed or refuse, None)


def hub_documents(source: Source, *, skip: int = 0) -> Iterator[Iterable[str]]:
    """A document for each record after the first `skip`, as `read_documents` gives them."""
    return documents_in(_records(source, skip, refuse, source.field or TEXT_FIELD), source.field)


def hub_identity(source: Source) -> str:
    """Changes whenever the records may have. Offline, it is what it was when the Hub last answered."""
    hub = str(source.hub)
    if Path(hub).is_dir():
        files = find_files(hub) + list(Path(hub).glob("README.md"))  # the card says what each split holds
        version: Any = sorted({(file.relative_to(hub).as_posix(), content_hash(file)) for file in files})
    else:
        version = [hub, _commit(hub, source.revision)]
    return fingerprint_of(version, source.name, source.split or "train")


def _records(source: Source, skip: int, on_malformed: OnMalformed, field: str | None) -> Iterator[Record]:
    import datasets

    hub, split = str(source.hub), source.split or "train"
    revision = None if Path(hub).is_dir() else _commit(hub, source.revision)
    with _explained(hub):
        builder = datasets.load_dataset_builder(hub, source.name, revision=revision)
        files = builder.config.data_files or {}
        if files and split not in files:
            raise InputError(
                f"{hub}: has no split `{split}`. Set `split` to one of {', '.join(map(str, files))}."
            )

        if _is_plain(builder) and all(map(holds_records, files[split])):
            # `datasets` would guess types in these, turning 007 into 7.0 and a date into a datetime.
            records = (
                record for url in files[split] for record in records_of(_file(url), on_malformed, field)
            )
            yield from islice(records, skip, None)
            return

        stream = builder.as_streaming_dataset(split)
        for number, values in enumerate(stream.skip(skip) if skip else stream, start=skip + 1):
            yield Record.of(values, f"{hub}, {split} record {number}")


def _is_plain(builder: Any) -> bool:
    """Whether the data set is JSON or CSV files, and its card asks for no special way to read them."""
    options = ("field", "names", "column_names", "skiprows")
    return builder.name in ("json", "csv") and not any(getattr(builder.config, key, None) for key in options)


def _file(url: str) -> File:
    from datasets.utils.file_utils import xopen  # it retries a dropped connection

    return File(url, partial(xopen, url, "rb"))


@cache
def _commit(hub: str, revision: str | None) -> str:
    """Asked once, so that all of one preparation reads one version."""
    from huggingface_hub import HfApi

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
