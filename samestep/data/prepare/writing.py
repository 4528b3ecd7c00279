"""Filling a folder with shards, in a way that continues after a kill at any moment.

`unfinished.json` comes first, and says how far the shards can be trusted. `manifest.json` comes last.
"""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from samestep.console import say
from samestep.data.prepare.batches import batches
from samestep.data.prepare.inputs import Input
from samestep.data.progress import progress
from samestep.data.shards.formats import dtype_for
from samestep.data.shards.manifest import (
    MANIFEST,
    PROGRESS,
    TOKENIZER_FOLDER,
    Job,
    Manifest,
    Place,
    ShardEntry,
    Split,
    Unfinished,
    read_stored,
)
from samestep.data.shards.shard import open_shard
from samestep.data.shards.writer import ShardWriter
from samestep.data.tokenizers import Tokenizer
from samestep.data.workers import encoded
from samestep.errors import InputError
from samestep.files import remove, replacing, write_json

# At least. On slow storage the interval grows, so that saving takes a twentieth of the time at most.
SECONDS_BETWEEN_SAVES = 1.0

_SPLITS: tuple[Split, ...] = ("val", "train")
_Writers = dict[Split, ShardWriter]


def write_shards(
    folder: Path, job: Job, inputs: Sequence[Input], tokenizer: Tokenizer, *, workers: int, portable: bool
) -> Manifest:
    """Start, continue or just confirm a job, in a folder that the caller has locked.

    A `portable` folder carries its tokenizer.
    """
    manifest = read_stored(folder / MANIFEST, Manifest)
    if manifest is None:
        state = _starting_point(folder, job)
        write_json(folder / PROGRESS, state.model_dump())

        dtype = dtype_for(tokenizer.vocab_size)
        writers = {split: ShardWriter(folder, split, dtype, job.shard_tokens) for split in _SPLITS}
        for split, writer in writers.items():
            writer.rewind(state.tokens.get(split, 0))
        place = _encode(folder, state, inputs, tokenizer, writers, workers)
        for given in inputs:
            given.require_unchanged()

        manifest = _manifest(job, tokenizer, writers, place.documents)
        if portable:
            with replacing(folder / TOKENIZER_FOLDER) as draft:
                tokenizer.save(draft)
        write_json(folder / MANIFEST, manifest.model_dump())
    elif manifest.job != job:
        raise _other_job(folder, manifest.job, job)

    remove(folder / PROGRESS)
    return manifest


def _starting_point(folder: Path, job: Job) -> Unfinished:
    state = read_stored(folder / PROGRESS, Unfinished)
    if state is None and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"out: {folder} is not empty. Choose a new folder, or empty it.")
    if state is None or not any(state.tokens.values()):
        return Unfinished(job=job)

    # A file that was mended after it was refused is still the same job.
    before = state.job
    if _difference(before, job, contents=False):
        raise _other_job(folder, before, job)
    begun = state.place.input + 1
    if before.inputs[:begun] != job.inputs[:begun]:
        say(f"{folder}: starting again, since the input has changed")
        return Unfinished(job=job)

    say(f"{folder}: continuing after {sum(state.tokens.values()):,} tokens")
    return state.model_copy(update={"job": job})


def _encode(
    folder: Path,
    state: Unfinished,
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    writers: _Writers,
    workers: int,
) -> Place:
    """Append all that is left, and return the last place."""
    job, place = state.job, state.place
    before, began = sum(state.tokens.values()), time.monotonic()
    due = began + SECONDS_BETWEEN_SAVES

    stream = encoded(tokenizer, batches(inputs, tokenizer, place), workers)
    with closing(stream), progress("preparing") as report:
        for ids, place in stream:
            entry = inputs[place.input].entry
            to_val = len(ids) if entry.split == "val" else max(0, job.val_tokens - writers["val"].tokens)
            writers["val"].append(ids[:to_val])
            writers["train"].append(ids[to_val:])

            now, tokens = time.monotonic(), {split: writer.tokens for split, writer in writers.items()}
            total = sum(tokens.values())
            report(
                f"{entry.name} ({place.input + 1:,} of {len(inputs):,}), document {place.documents:,}, "
                f"{total:,} tokens, {(total - before) / max(now - began, 1e-3):,.0f} tokens/s"
            )

            if now >= due:
                for writer in writers.values():
                    writer.flush()
                write_json(folder / PROGRESS, Unfinished(job=job, place=place, tokens=tokens).model_dump())
                due = now + SECONDS_BETWEEN_SAVES * max(1, 20 * (time.monotonic() - now))
    return place


def _manifest(job: Job, tokenizer: Tokenizer, writers: _Writers, documents: int) -> Manifest:
    tokens = sum(writer.tokens for writer in writers.values())
    if not writers["train"].tokens:
        names = job.inputs[0].name + (" and the other inputs" if len(job.inputs) > 1 else "")
        if tokens and job.val_tokens >= tokens:
            raise InputError(
                f"val_tokens: {job.val_tokens:,} leaves nothing of {tokens:,} tokens to train on. Empty the "
                "output folder, and retry with fewer."
            )
        raise InputError(f"{names}: empty, with no text to train on. Check the path, and the field's name.")

    entries = []
    for split, writer in writers.items():
        writer.flush()
        for shard in map(open_shard, writer.paths):
            entries.append(
                ShardEntry(file=shard.path.name, split=split, tokens=shard.layout.tokens, hash=shard.hash)
            )
    return Manifest(
        job=job,
        tokenizer=tokenizer.name,
        vocab_size=tokenizer.vocab_size,
        dtype=dtype_for(tokenizer.vocab_size).name,
        documents=documents,
        tokens=tokens,
        shards=tuple(entries),
    )


def _difference(before: Job, now: Job, *, contents: bool) -> str | None:
    def inputs(job: Job) -> list[object]:
        return [entry if contents else (entry.name, entry.field, entry.split) for entry in job.inputs]

    changes = {
        "other input": inputs(before) != inputs(now),
        "another tokenizer": before.tokenizer_fingerprint != now.tokenizer_fingerprint,
        f"shard_tokens {before.shard_tokens}": before.shard_tokens != now.shard_tokens,
        f"val_tokens {before.val_tokens}": before.val_tokens != now.val_tokens,
    }
    return next((what for what, changed in changes.items() if changed), None)


def _other_job(folder: Path, before: Job, now: Job) -> InputError:
    return InputError(
        f"out: {folder} holds shards made with {_difference(before, now, contents=True)}. Choose a new "
        "folder, or empty it."
    )
