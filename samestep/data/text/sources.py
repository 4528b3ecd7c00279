"""What each source of a text recipe holds: shards, or documents that are prepared on first use."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from samestep.config.data import Data, Source
from samestep.data.prepare.inputs import Input, inputs_of
from samestep.data.prepare.preparing import cached_shards
from samestep.data.reading import find_files
from samestep.data.remote import AnyPath, as_paths, downloaded, find_remote
from samestep.data.shards.folder import META, ShardSet, is_shard_file, open_shards
from samestep.data.shards.manifest import TOKENIZER_FOLDER
from samestep.data.shards.shard import Shard
from samestep.data.shards.tokens import Tokens
from samestep.data.sources import named_splits, source_names
from samestep.data.tokenizers import Tokenizer
from samestep.errors import InputError
from samestep.files import is_url, user_path


@dataclass(frozen=True)
class TextSource:
    """One entry of `data.train` or `data.val`, with either `shards` or `inputs`."""

    name: str
    given: Source
    shards: ShardSet | None = None
    inputs: Sequence[Input] = ()
    notes: Sequence[str] = ()

    @property
    def origin(self) -> str:
        """As the recipe gives it."""
        return str(self.given.hub or self.given.path)

    @property
    def is_file(self) -> bool:
        """Whether the recipe names one file, and not a folder or a glob."""
        if not is_url(self.origin):
            return user_path(self.origin).is_file()
        return bool(self.shards and self.origin.endswith(str(self.shards.shards[0].path)))

    def own_tokenizer(self) -> Tokenizer | None:
        """The one that made the shards, where that is recorded."""
        folders = self.shards.folders if self.shards else []
        return next((folder.tokenizer for folder in folders if folder.tokenizer), None)

    def splits(self, tokenizer: Tokenizer) -> "Splits":
        if self.shards:
            self.shards.require_tokenizer(tokenizer)
        found = self.shards or cached_shards(self.given, self.inputs, tokenizer)

        named: dict[str, list[Shard]] = {"train": [], "val": [], "test": []}
        for shard, split in zip(found.shards, found.splits, strict=True):
            named[split].append(shard)
        return Splits(self, found, *(Tokens.of(shards) for shards in named.values()))


@dataclass(frozen=True)
class Splits:
    """A source's tokens, by the names of its files."""

    source: TextSource
    shards: ShardSet
    train: Tokens
    val: Tokens
    test: Tokens


def find_sources(data: Data) -> tuple[list[TextSource], list[TextSource]]:
    """The training and the validation sources. Nothing is tokenized yet, so a wrong path shows at once."""
    train, val = (
        [_find(key, source, name) for source, name in zip(sources, source_names(sources), strict=True)]
        for key, sources in [("data.train", data.train), ("data.val", data.val)]
    )
    return train, val


def _find(key: str, source: Source, name: str) -> TextSource:
    if source.fields:
        raise InputError(f"{key}: `fields` is for chat data. Use `field` for text, or set data.kind=chat.")
    if source.path is None:
        return TextSource(name, source, inputs=inputs_of(source))

    files: Sequence[AnyPath] = (
        find_remote(source.path, key) if is_url(source.path) else find_files(source.path)
    )
    if not any(is_shard_file(path) for path in files):
        inputs = inputs_of(source, downloaded(files))
        notes = [f"{name}: left out {left:,} test files"] if (left := len(files) - len(inputs)) else []
        return TextSource(name, source, inputs=inputs, notes=notes)

    notes = []
    marks = [path for path in files if is_shard_file(path)]
    if others := _documents_beside(marks, files):
        # nanoGPT keeps its input beside train.bin, but a stray .bin must not stand in for a corpus.
        if "train" not in named_splits(as_paths(marks)) and _size(others) > _size(marks):
            raise InputError(
                f"{key}: {source.path} holds more documents than token shards, such as {others[0].name} and "
                f"{marks[0].name}. Choose one kind with a glob, as in '*{others[0].suffix}'."
            )
        notes.append(f"{name}: using its token shards, and not its other files, such as {others[0].name}")

    shards = open_shards(files)
    is_folder = not glob.has_magic(source.path) if is_url(source.path) else user_path(source.path).is_dir()
    if is_folder and (gap := _gap(as_paths(shard.path for shard in shards.shards))):
        notes.append(f"{name}: a shard may be missing, since none is numbered {gap}")
    return TextSource(name, source, shards=shards, notes=notes)


def _documents_beside(marks: Sequence[AnyPath], files: Sequence[AnyPath]) -> list[AnyPath]:
    """The files that are neither shards nor what their writers leave with them."""
    ours = {*marks, *(path.parent / part for path in marks for part in (META, TOKENIZER_FOLDER))}
    return [path for path in files if ours.isdisjoint([path, *path.parents])]


def _size(paths: Sequence[AnyPath]) -> int:
    return sum(path.stat().st_size for path in paths)


def _gap(paths: Sequence[Path]) -> int | None:
    """The first number that the names of training shards skip."""
    train = [path for path, split in zip(paths, named_splits(paths), strict=True) if split == "train"]
    numbers = {int(found[1]) for path in train if (found := re.search(r"(\d+)$", path.stem))}
    return next((number + 1 for number in sorted(numbers)[:-1] if number + 1 not in numbers), None)
