"""The record that `samestep prepare` leaves beside its shards."""

import json
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_serializer

from samestep.data.remote import AnyPath
from samestep.errors import InputError

FORMAT = "samestep-shards"
FORMAT_VERSION = 1

MANIFEST = "manifest.json"
PROGRESS = "unfinished.json"
TOKENIZER_FOLDER = "tokenizer"
SHARD_TOKENS = 100_000_000

Split = Literal["train", "val"]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class InputEntry(Stored):
    name: str
    hash: str  # of a file's bytes, or of a Hub data set's identity
    bytes: int | None  # of a file
    field: str | None
    split: Split
    encoding: str | None = None

    @model_serializer(mode="wrap")
    def _without_unset_encoding(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """So a manifest, and the name of a folder in the cache, are those that release 0.1 made."""
        return {key: value for key, value in dump(self).items() if key != "encoding" or value}


class Preparation(Stored):
    """All that decides the bytes of the shards."""

    tokenizer_fingerprint: str
    shard_tokens: int
    val_tokens: int
    inputs: tuple[InputEntry, ...]


class Versioned(Stored):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    job: Preparation


class Place(NamedTuple):
    """How much of a job's input has been read."""

    input: int = 0  # the one being read
    document: int = 0  # the one being read, within that input
    spans: int = 0  # of that document
    documents: int = 0  # that had text, over all inputs


class HubFile(NamedTuple):
    """One of a Hub data set's files."""

    number: int = 0
    earlier: int = 0  # documents in the files before it


class Unfinished(Versioned):
    """The shards hold `tokens` for the input up to `place`. Anything after them is written again."""

    place: Place = Place()
    tokens: dict[Split, int] = {}
    file: HubFile | None = None  # the one that `place` lies in. Release 0.1 did not record it


class ShardEntry(Stored):
    file: str
    split: Split
    tokens: int
    hash: str
    tail: str | None = None  # its `tail_hash`. Release 0.1 recorded none

    @model_serializer(mode="wrap")
    def _without_unset_tail(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key != "tail" or value}


class Manifest(Versioned):
    tokenizer: str
    vocab_size: int
    dtype: str
    documents: int
    tokens: int
    shards: tuple[ShardEntry, ...]


Contents = TypeVar("Contents", bound=Versioned)


def read_stored(path: AnyPath, kind: type[Contents]) -> Contents | None:
    """The record in a file; None if there is no such file, or if it is another program's."""
    damaged = InputError(f"{path}: damaged. Restore it, or prepare the data again in an empty folder.")
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None

    try:
        found: Any = json.loads(content)
    except (ValueError, RecursionError):
        if FORMAT.encode() in content or (path.parent / TOKENIZER_FOLDER).is_dir():
            raise damaged from None
        return None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        return None

    version = found.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {version}, and this samestep reads up to {FORMAT_VERSION}. "
            "Upgrade samestep."
        )
    try:
        return kind.model_validate(found)
    except ValidationError:
        raise damaged from None
