"""`samestep prepare`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from samestep.config.data import Source
from samestep.console import say
from samestep.data.locking import locked
from samestep.data.prepare.cache import alphabet_of
from samestep.data.prepare.inputs import Input, inputs_of, named_sources
from samestep.data.prepare.writing import write_shards
from samestep.data.reading import find_files
from samestep.data.shards.folder import is_shard_file, open_shards
from samestep.data.shards.manifest import MANIFEST, PROGRESS, SHARD_TOKENS, Preparation
from samestep.data.tokenizers import chars_tokenizer, load_tokenizer
from samestep.data.workers import usable_cores
from samestep.errors import InputError
from samestep.files import PathLike, require_writable, user_path


@dataclass(frozen=True)
class Prepared:
    """A finished folder of shards."""

    folder: Path
    documents: int
    train_tokens: int
    val_tokens: int
    shards: int


def prepare(
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    tokenizer: str = "gpt2",
    field: str | None = None,
    encoding: str | None = None,
    name: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    val_tokens: int = 0,
    shard_tokens: int = SHARD_TOKENS,
    workers: int | None = None,
) -> Prepared:
    """Tokenize documents into a folder of shards. The same call continues one that was stopped.

    `inputs` are files, folders, globs, or Hub data sets written `hub:ORG/NAME`, of which `name`, `split`
    and `revision` choose a part. `field` holds each record's text, and `encoding` is the files'. The first
    `val_tokens` become validation shards. `workers` is every core by default, and has no effect on the
    result.
    """
    counts = [("val_tokens", val_tokens, 0), ("shard_tokens", shard_tokens, 1), ("workers", workers, 1)]
    for key, count, least in counts:
        if count is not None and (not isinstance(count, int) or count < least):
            raise InputError(f"{key}: {count!r} is not a whole number of at least {least}.")

    sources = named_sources(inputs, field, encoding, name=name, split=split, revision=revision)

    folder = user_path(out, "out")
    require_writable(folder, "out")
    found: list[Input] = []
    for source in sources:
        found += inputs_of(source) if source.hub else _local_inputs(source, folder)
    if val_tokens and (named := [given.entry.name for given in found if given.entry.split == "val"]):
        raise InputError(f"val_tokens: {named[0]} is already the validation data. Leave val_tokens out.")

    chosen = chars_tokenizer(alphabet_of(found)) if tokenizer == "chars" else load_tokenizer(tokenizer)
    job = Preparation(
        tokenizer_fingerprint=chosen.fingerprint,
        shard_tokens=shard_tokens,
        val_tokens=val_tokens,
        inputs=tuple(given.entry for given in found),
    )
    with locked(folder, lock := folder / ".lock"):
        try:
            cores = workers or usable_cores()
            manifest = write_shards(folder, job, found, chosen, workers=cores, portable=True)
        finally:
            if not (folder / PROGRESS).exists():  # finished or refused, so nobody will write here
                lock.unlink(missing_ok=True)

    open_shards([folder / MANIFEST])  # one that was finished earlier may have been damaged since
    held = sum(entry.tokens for entry in manifest.shards if entry.split == "val")
    return Prepared(folder, manifest.documents, manifest.tokens - held, held, len(manifest.shards))


def _local_inputs(source: Source, out: Path) -> list[Input]:
    assert source.path is not None
    if source.path and user_path(source.path).resolve().is_relative_to(out := out.resolve()):
        raise InputError(f"out: {out} holds the input {source.path}. Choose a new folder.")

    files = [path for path in find_files(source.path) if not path.resolve().is_relative_to(out)]
    if not files:
        raise InputError(f"{source.path}: holds no documents. Check the path.")
    if shard := next(filter(is_shard_file, files), None):
        raise InputError(
            f"{shard}: belongs to token shards, which need no preparing. Give them to data.train as they "
            "are, or leave them out of the input."
        )

    inputs = inputs_of(source, files)
    if left := len(files) - len(inputs):
        say(f"{source.path}: left out {left:,} test files")
    return inputs
