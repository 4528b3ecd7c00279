"""Filling a folder with shards, in a way that continues after a kill at any moment.

`unfinished.json` comes first, and says how far the shards can be trusted. `manifest.json` comes last.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from numpy.typing import NDArray

from samestep.console import tell
from samestep.data.prepare.inputs import Input
from samestep.data.prepare.parts import InputPart, batches, parts_after
from samestep.data.prepare.readers import SPOOLS, ReaderPool, Spool, spooled_tokens
from samestep.data.progress import Pace, progress
from samestep.data.shards.formats import dtype_for
from samestep.data.shards.manifest import (
    MANIFEST,
    PROGRESS,
    TOKENIZER_FOLDER,
    HubFile,
    Manifest,
    Preparation,
    ShardEntry,
    Split,
    Unfinished,
    read_stored,
)
from samestep.data.shards.shard import open_shard, tail_hash
from samestep.data.shards.writer import ShardWriter
from samestep.data.tokenizers import Tokenizer
from samestep.data.workers import encoded
from samestep.errors import InputError
from samestep.files import remove, replacing, write_json

_SPLITS: tuple[Split, ...] = ("val", "train")
_Writers = dict[Split, ShardWriter]


def write_shards(
    folder: Path,
    job: Preparation,
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    *,
    workers: int,
    portable: bool,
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
        with progress("preparing") as report:
            shards = _Shards(folder, state, inputs, writers, report)
            shards.fill(tokenizer, workers)
        _require_text(job, writers)
        shards.save()
        remove(folder / SPOOLS)
        for given in inputs:
            given.require_unchanged()

        manifest = _manifest(job, tokenizer, writers, shards.state.place.documents)
        if portable:
            with replacing(folder / TOKENIZER_FOLDER) as draft:
                tokenizer.save(draft)
        write_json(folder / MANIFEST, manifest.model_dump())
    elif manifest.job != job:
        raise _other_job(folder, manifest.job, job)

    remove(folder / PROGRESS)
    return manifest


def _starting_point(folder: Path, job: Preparation) -> Unfinished:
    state = read_stored(folder / PROGRESS, Unfinished)
    if state is None and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"out: {folder} is not empty. Choose a new folder, or empty it.")
    if state is None or not (tokens := sum(state.tokens.values()) + spooled_tokens(folder)):
        return Unfinished(job=job, file=HubFile())

    # A file that was mended after it was refused is still the same job.
    before = state.job
    if _difference(before, job, contents=False):
        raise _other_job(folder, before, job)
    place = state.place
    begun = place.input + any([place.document, place.spans, *(state.file or ())])
    if before.inputs[:begun] != job.inputs[:begun]:
        tell(f"{folder}: starting again, since the input has changed")
        return Unfinished(job=job, file=HubFile())

    if before.inputs == job.inputs:
        tell(f"{folder}: continuing after {tokens:,} tokens")
    else:
        tell(f"{folder}: continuing, and reading again what has changed in the input")
    return state.model_copy(update={"job": job})


class _Shards:
    """Appends a job's parts in order: from its spool where a part has one, and otherwise as it is read."""

    def __init__(
        self,
        folder: Path,
        state: Unfinished,
        inputs: Sequence[Input],
        writers: _Writers,
        report: Callable[[str], None],
    ) -> None:
        self.state = state
        self._folder, self._inputs, self._writers, self._report = folder, inputs, writers, report
        self._checked = state.place.input
        self._copied: list[Path] = []
        self._saving, self._counting = Pace(), Pace()
        self._began, self._found = time.monotonic(), 0

    def fill(self, tokenizer: Tokenizer, workers: int) -> None:
        parts = parts_after(self.state, self._inputs)
        if parts and self.state.file is None:
            self.state = self.state.model_copy(update={"file": parts[0].file})
            self.save()

        with closing(ReaderPool(self._folder, parts, tokenizer, workers)) as readers:
            self._found = sum(self.state.tokens.values()) + spooled_tokens(self._folder)
            for number, spool in enumerate(readers.spools):
                part = replace(spool.part, file=self.state.file or HubFile())
                self._await(readers, number)
                if spool.folder.exists():
                    self._copy(replace(spool, part=part), tokenizer)
                else:
                    self._read(part, tokenizer, spool.workers)

                if part.hub:  # far dearer to read again than to record
                    self.save()
                else:
                    self._saving.when_due(self.save)

    def save(self) -> None:
        """Nothing is recorded of a file that has changed since it was hashed."""
        for given in self._inputs[self._checked : self.state.place.input + 1]:
            given.require_unchanged()
        self._checked = self.state.place.input
        for writer in self._writers.values():
            writer.flush()

        tokens = {split: writer.tokens for split, writer in self._writers.items()}
        write_json(self._folder / PROGRESS, self.state.model_copy(update={"tokens": tokens}).model_dump())
        while self._copied:
            remove(self._copied.pop())

    def _await(self, readers: ReaderPool, number: int) -> None:
        def show() -> None:
            self._show(readers.spools[number].part, readers.tokens_from(number))

        self._counting.when_due(show)
        while not readers.done_with(number):
            self._counting.when_due(show)

    def _read(self, part: InputPart, tokenizer: Tokenizer, workers: int) -> None:
        before = self.state
        with closing(encoded(tokenizer, batches(part, tokenizer, part.start), workers)) as stream:
            for ids, place in stream:
                self._append(part, ids)
                self.state = part.advanced(before, place, finished=False)
                self._show(part, 0)
                self._saving.when_due(self.save)
        self.state = part.advanced(before, place, finished=True)

    def _copy(self, spool: Spool, tokenizer: Tokenizer) -> None:
        with closing(spool.fill(tokenizer)) as rest:
            for tokens in rest:
                self._show(spool.part, tokens)
        for ids in spool.chunks(tokenizer):
            self._append(spool.part, ids)
        self.state = spool.part.advanced(self.state, spool.state().place, finished=True)
        self._copied.append(spool.folder)

    def _append(self, part: InputPart, ids: NDArray) -> None:
        val, train = self._writers["val"], self._writers["train"]
        is_val = part.inputs[0].entry.split == "val"
        to_val = len(ids) if is_val else max(0, self.state.job.val_tokens - val.tokens)
        val.append(ids[:to_val])
        train.append(ids[to_val:])

    def _show(self, part: InputPart, spooled: int) -> None:
        total = spooled + sum(writer.tokens for writer in self._writers.values())
        rate = max(total - self._found, 0) / max(time.monotonic() - self._began, 1e-3)

        number = min(self.state.place.input, part.first + len(part.inputs) - 1)
        at, of = (part.file.number, part.hub.files) if part.hub else (number, len(self._inputs))
        name = self._inputs[number].entry.name
        self._report(f"{name} (file {at + 1:,} of {of:,}), {total:,} tokens, {rate:,.0f} tokens/s")


def _require_text(job: Preparation, writers: _Writers) -> None:
    tokens = sum(writer.tokens for writer in writers.values())
    if not writers["train"].tokens:
        names = job.inputs[0].name + (" and the other inputs" if len(job.inputs) > 1 else "")
        if tokens and job.val_tokens >= tokens:
            raise InputError(
                f"val_tokens: {job.val_tokens:,} leaves nothing of {tokens:,} tokens to train on. Empty the "
                "output folder, and retry with fewer."
            )
        raise InputError(f"{names}: empty, with no text to train on. Check the path, and the field's name.")


def _manifest(job: Preparation, tokenizer: Tokenizer, writers: _Writers, documents: int) -> Manifest:
    entries = []
    for split, writer in writers.items():
        for shard in map(open_shard, writer.paths):
            name, tokens, tail = shard.path.name, shard.header.tokens, tail_hash(shard.path, shard.header)
            entries.append(ShardEntry(file=name, split=split, tokens=tokens, hash=shard.hash, tail=tail))
    return Manifest(
        job=job,
        tokenizer=tokenizer.name,
        vocab_size=tokenizer.vocab_size,
        dtype=dtype_for(tokenizer.vocab_size).name,
        documents=documents,
        tokens=sum(entry.tokens for entry in entries),
        shards=tuple(entries),
    )


def _difference(before: Preparation, now: Preparation, *, contents: bool) -> str | None:
    def inputs(job: Preparation) -> list[object]:
        return [entry if contents else (entry.name, entry.field, entry.split) for entry in job.inputs]

    changes = {
        "other input": inputs(before) != inputs(now),
        "another tokenizer": before.tokenizer_fingerprint != now.tokenizer_fingerprint,
        f"shard_tokens {before.shard_tokens}": before.shard_tokens != now.shard_tokens,
        f"val_tokens {before.val_tokens}": before.val_tokens != now.val_tokens,
    }
    return next((what for what, changed in changes.items() if changed), None)


def _other_job(folder: Path, before: Preparation, now: Preparation) -> InputError:
    return InputError(
        f"out: {folder} holds shards made with {_difference(before, now, contents=True)}. Choose a new "
        "folder, or empty it."
    )
