"""Preparing documents: into a folder that the user names, or into the cache, to be found again by content."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from samestep.config.data import Source
from samestep.console import say
from samestep.data.fingerprints import fingerprint_of, remembered
from samestep.data.locking import locked
from samestep.data.prepare.inputs import Input, inputs_of, named_sources, suggest_elsewhere
from samestep.data.prepare.writing import write_shards
from samestep.data.reading import find_files
from samestep.data.shards.folder import ShardSet, is_shard_file, open_shards
from samestep.data.shards.manifest import MANIFEST, PROGRESS, SHARD_TOKENS, Preparation
from samestep.data.sources import source_names
from samestep.data.tokenizers import Tokenizer, chars_tokenizer, load_tokenizer
from samestep.data.tokenizers.encoders import CharEncoder
from samestep.data.workers import usable_cores
from samestep.errors import InputError
from samestep.files import PathLike, cache_folder, remove, require_writable, user_path

_SHARDS = "shards-v1"
# Less is prepared sooner than it is copied to another machine and back.
LARGE_BYTES = 1 << 30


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


def cached_shards(source: Source, inputs: Sequence[Input], tokenizer: Tokenizer) -> ShardSet:
    entries = tuple(given.entry for given in inputs)
    job = Preparation(
        tokenizer_fingerprint=tokenizer.fingerprint, shard_tokens=SHARD_TOKENS, val_tokens=0, inputs=entries
    )
    folder = cache_folder() / _SHARDS / fingerprint_of(job.model_dump())
    if found := _whole(folder):
        return found

    require_writable(folder, "SAMESTEP_CACHE")
    if source.hub or sum(entry.bytes or 0 for entry in entries) >= LARGE_BYTES:
        _announce(source, folder, tokenizer)
    with locked(folder):
        if found := _whole(folder):
            return found
        if (folder / MANIFEST).exists():  # damaged, perhaps by a scratch disk's purge
            remove(folder)
        folder.mkdir(exist_ok=True)
        write_shards(folder, job, inputs, tokenizer, workers=usable_cores(), portable=False)
    return open_shards([folder / MANIFEST])


def alphabet_of(inputs: Sequence[Input]) -> list[str]:
    """Every character of the documents, in the order of their code points."""

    def characters() -> list[str]:
        found: set[str] = set()
        for given in inputs:
            for document in given.documents():
                for piece in document:
                    found.update(piece)
        if not found:
            raise InputError(f"{inputs[0].entry.name}: empty, with no text to train on. Check the path.")
        return sorted(found)

    content = fingerprint_of([given.entry.model_dump() for given in inputs])
    return remembered(f"alphabet of {content}", "1", characters)


def _announce(source: Source, folder: Path, tokenizer: Tokenizer) -> None:
    origin = source.hub or source.path
    say(f"preparing {origin} in {folder}. If stopped, it continues next time.")
    if not isinstance(tokenizer.encoder, CharEncoder):  # an alphabet may come from other sources too
        out = f"{source_names([source])[0]}-shards"
        then = f"copy the whole folder {out} to this machine, and give it as the `path` in place of {origin}"
        suggest_elsewhere(source, out, then, tokenizer=tokenizer.name)


def _whole(folder: Path) -> ShardSet | None:
    with suppress(InputError):
        if (folder / MANIFEST).exists() and (found := open_shards([folder / MANIFEST])).shards:
            return found
    return None
