"""Documents that a recipe names, prepared once and then found again by their content."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from samestep.config.data import Source
from samestep.console import say
from samestep.data.fingerprints import fingerprint_of, remembered
from samestep.data.locking import locked
from samestep.data.prepare.inputs import Input, suggest_elsewhere
from samestep.data.prepare.writing import write_shards
from samestep.data.shards.folder import ShardSet, open_shards
from samestep.data.shards.manifest import MANIFEST, SHARD_TOKENS, Preparation
from samestep.data.sources import source_names
from samestep.data.tokenizers import Tokenizer
from samestep.data.tokenizers.encoders import CharEncoder
from samestep.data.workers import usable_cores
from samestep.errors import InputError
from samestep.files import cache_folder, remove, require_writable

_SHARDS = "shards-v1"
# Less is prepared sooner than it is copied to another machine and back.
LARGE_BYTES = 1 << 30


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
