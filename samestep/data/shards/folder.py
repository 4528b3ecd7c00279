"""From the files that a path matches to checked shards, with what their folders say about them."""

import io
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

from samestep.console import is_main_process
from samestep.data.progress import progress
from samestep.data.remote import AnyPath, RemoteFile, as_paths, on_disk
from samestep.data.shards.formats import SUFFIXES
from samestep.data.shards.manifest import MANIFEST, PROGRESS, TOKENIZER_FOLDER, Manifest, read_stored
from samestep.data.shards.shard import Shard, open_shard
from samestep.data.shards.streaming import open_remote_shard
from samestep.data.sources import named_splits
from samestep.data.tokenizers import Tokenizer, chars_tokenizer, load_tokenizer
from samestep.errors import InputError, first_line

_GPT2_SEPARATOR = 50256
_REMOTE_SHARDS_AT_ONCE = 16
# A larger source in a bucket is not read through before the run, if it has a manifest to go by.
READ_THROUGH_BYTES = 1 << 30

META = "meta.pkl"
_MAX_BYTES = 1 << 26


@dataclass(frozen=True)
class ShardFolder:
    """A folder that holds shards, and whatever its writer recorded there."""

    path: AnyPath
    manifest: Manifest | None
    alphabet: list[str] | None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The one that made the shards, where that is recorded."""
        if self.manifest is None:
            return chars_tokenizer(self.alphabet) if self.alphabet else None
        if not (saved := self.path / TOKENIZER_FOLDER).is_dir():
            raise InputError(
                f"{saved}: missing. Restore it, or set `tokenizer` to {self.manifest.tokenizer}."
            )
        return replace(load_tokenizer(on_disk(saved)), name=self.manifest.tokenizer)

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        if self.manifest and self.manifest.job.tokenizer_fingerprint == tokenizer.fingerprint:
            return
        if self.tokenizer and self.tokenizer.fingerprint != tokenizer.fingerprint:
            theirs = self.manifest.tokenizer if self.manifest else f"the characters of {META}"
            raise InputError(
                f"tokenizer: {tokenizer.name} is not the tokenizer that made the shards in {self.path} "
                f"({theirs}). Leave `tokenizer` unset to use theirs, or prepare the text again with this one."
            )


@dataclass(frozen=True)
class ShardSet:
    shards: list[Shard]
    folders: list[ShardFolder]

    @property
    def splits(self) -> list[str]:
        """Each shard's split, by its name. One that names none is for training."""
        return [split or "train" for split in named_splits(as_paths(shard.path for shard in self.shards))]

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse a tokenizer that did not make these shards, as far as can be told."""
        for folder in self.folders:
            folder.require_tokenizer(tokenizer)

        top = max(self.shards, key=lambda shard: shard.highest)
        if top.highest >= tokenizer.vocab_size:
            raise InputError(
                f"{top.path}: holds the id {top.highest}, beyond the vocabulary of {tokenizer.name} "
                f"({tokenizer.vocab_size} tokens). Set `tokenizer` to the one that made the shards."
            )

        # Other trainers' shards name no tokenizer, but GPT-2's give themselves away.
        recorded = any(folder.manifest or folder.alphabet for folder in self.folders)
        if recorded or top.highest != _GPT2_SEPARATOR or tokenizer.separator == _GPT2_SEPARATOR:
            return
        if tokenizer.decode([_GPT2_SEPARATOR]) not in ("<|endoftext|>", ""):
            raise InputError(
                f"tokenizer: {tokenizer.name} does not fit {top.path}, whose ids end at GPT-2's separator "
                f"({_GPT2_SEPARATOR}). Set tokenizer=gpt2, or prepare the text again with this one."
            )


def is_shard_file(path: AnyPath) -> bool:
    """Whether a file shows its folder to hold shards. It may be all that is left of them."""
    if path.name == MANIFEST:
        return read_stored(path, Manifest) is not None
    return path.name == PROGRESS or path.suffix.lower() in (*SUFFIXES, ".idx")


def open_shards(files: Sequence[AnyPath]) -> ShardSet:
    """The shards among `files`, in that order. A manifest or index among them must have all of its own."""
    marks = [path for path in files if is_shard_file(path)]
    folders = {parent: _open_folder(parent) for parent in dict.fromkeys(path.parent for path in marks)}
    recorded = {
        parent / entry.file: entry.hash
        for parent, folder in folders.items()
        for entry in (folder.manifest.shards if folder.manifest else ())
    }

    paths: list[AnyPath] = []
    for path in marks:
        if path.name == MANIFEST:
            paths += [listed for listed in recorded if listed.parent == path.parent]
        elif path.suffix.lower() == ".idx":
            paths.append(path.with_suffix(".bin"))
        elif folders[path.parent].manifest and path not in recorded:
            raise InputError(f"{path}: not in its folder's {MANIFEST}. Move it to a folder of its own.")
        elif path.name != PROGRESS:
            paths.append(path)

    shards, unique = [], dict.fromkeys(paths)
    remote = [path for path in unique if isinstance(path, RemoteFile) and path.exists()]
    is_large = sum(path.stat().st_size for path in remote) > READ_THROUGH_BYTES

    def checked(path: AnyPath) -> Shard:
        return _checked(path, recorded.get(path), folders[path.parent].manifest if is_large else None)

    with (
        progress("checking shards", shown=is_main_process()) as report,
        ThreadPoolExecutor(_REMOTE_SHARDS_AT_ONCE) as pool,
    ):
        for shard in pool.map(checked, unique) if remote else map(checked, unique):
            shards.append(shard)
            report(f"{len(shards)} of {len(unique)}")
    return ShardSet(shards, list(folders.values()))


def _open_folder(path: AnyPath) -> ShardFolder:
    manifest = read_stored(path / MANIFEST, Manifest)
    if manifest is None and (path / PROGRESS).exists():
        raise InputError(
            f"{path}: its preparation has not finished. The same `samestep prepare` command continues it."
        )
    alphabet = read_alphabet(path / META) if manifest is None and (path / META).exists() else None
    return ShardFolder(path, manifest, alphabet)


def _checked(path: AnyPath, recorded_hash: str | None, trusted: Manifest | None) -> Shard:
    if not path.exists():
        raise InputError(f"{path}: this shard is missing. Restore it, or prepare the data again.")

    shard = open_remote_shard(path, trusted) if isinstance(path, RemoteFile) else open_shard(path)
    if recorded_hash not in (None, shard.hash):
        raise InputError(
            f"{path}: its tokens are not those that {MANIFEST} records. Restore it, or prepare it again."
        )
    return shard


class _PlainValues(pickle.Unpickler):
    """A pickle can call only what it imports, and this one imports nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and samestep runs no code from a file")


def read_alphabet(path: AnyPath) -> list[str] | None:
    """The characters of a `meta.pkl` in the order of their ids; None if it lists no tokens."""
    try:
        with path.open("rb") as file:
            meta = _PlainValues(io.BytesIO(file.read(_MAX_BYTES))).load()
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path}: not nanoGPT's plain dict of vocab_size, stoi and itos ({first_line(error)}). "
            "Make it again, or remove it and set `tokenizer`."
        ) from None

    table = meta.get("itos") if isinstance(meta, dict) else None
    if not isinstance(table, dict | list):
        return None

    alphabet = [table.get(index) for index in range(len(table))] if isinstance(table, dict) else table
    characters = [entry for entry in alphabet if isinstance(entry, str) and len(entry) == 1]
    if not alphabet or len(set(characters)) != len(alphabet):
        raise InputError(
            f"{path}: its itos does not give each id from 0 a character of its own. Remove it and set "
            "`tokenizer` to the one that made the shards."
        )
    return characters
