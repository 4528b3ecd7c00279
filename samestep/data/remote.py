"""A source's files in object storage: which a URL names, and their copies in the cache."""

import glob
import io
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, BinaryIO, TypeAlias

from samestep.data.fingerprints import fingerprint_of
from samestep.data.locking import locked
from samestep.data.progress import progress
from samestep.data.reading import find_files
from samestep.data.storage import Entry, Store
from samestep.errors import InputError
from samestep.files import cache_folder, is_url, replacing, require_writable

_DOWNLOADS = "downloads-v1"
_DOWNLOADS_AT_ONCE = 8


class _Listing:
    """The objects of a store as they were when first asked about. A run holds them to that."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._entries: dict[str, Entry | None] = {}
        self._folders: set[str] = set()  # whose objects are all among the entries

    def entry(self, path: str) -> Entry | None:
        if path not in self._entries:
            self._entries[path] = None if self._is_listed(path) else self.store.entry(path)
        return self._entries[path]

    def below(self, folder: str) -> list[str]:
        if not self._is_listed(f"{folder}/"):
            self._entries = {**self.store.find(folder), **self._entries}
            self._folders.add(folder)
        return [path for path, entry in self._entries.items() if entry and path.startswith(f"{folder}/")]

    def _is_listed(self, path: str) -> bool:
        return any(path.startswith(f"{folder}/") for folder in self._folders)


@dataclass(frozen=True)
class RemoteFile:
    """An object or a folder of them, with as much of `Path` as the readers of shards use."""

    listing: _Listing = field(compare=False)
    path: str  # in the store

    def __str__(self) -> str:
        return self.store.url(self.path)

    def __truediv__(self, name: str) -> "RemoteFile":
        return replace(self, path=f"{self.path}/{name}")

    @property
    def store(self) -> Store:
        return self.listing.store

    @property
    def entry(self) -> Entry:
        if entry := self.listing.entry(self.path):
            return entry
        raise FileNotFoundError(2, "No such object", str(self))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemoteFile":
        return replace(self, path=self.path.rpartition("/")[0])

    @property
    def parents(self) -> list["RemoteFile"]:
        return [self.parent, *self.parent.parents] if self.parent.path else []

    def with_suffix(self, suffix: str) -> "RemoteFile":
        return replace(self, path=self.path.removesuffix(self.suffix) + suffix)

    def exists(self) -> bool:
        return self.listing.entry(self.path) is not None

    def is_dir(self) -> bool:
        return bool(self.listing.below(self.path))

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self.entry.size)

    def open(self, mode: str = "rb") -> BinaryIO:
        return io.BufferedReader(_Reader(self))

    def read_bytes(self) -> bytes:
        return self.store.read_range(self.path, 0, self.entry.size)

    def require_unchanged(self) -> None:
        """Call it after reading. Then all that was read is of the listed version."""
        if (now := self.store.entry(self.path)) != self.entry:
            what = "changed while it was being read" if now else "can no longer be read (it is gone)"
            raise InputError(f"{self}: {what}. Restore it, then run again.")


AnyPath: TypeAlias = Path | RemoteFile


class _Reader(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._size, self._at = file, file.entry.size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._file.store.read_range(self._file.path, self._at, min(self._size, self._at + len(buffer)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def find_remote(url: str, key: str) -> list[RemoteFile]:
    """What `find_files` gives for a local copy, in the same order. `key` names the setting."""
    store = Store(url, key)
    named = RemoteFile(_Listing(store), store.root)
    parts = store.root.split("/")
    plain = list(takewhile(lambda part: not glob.has_magic(part), parts))
    base, pattern = replace(named, path="/".join(plain)), "/".join(parts[len(plain) :])

    if not pattern and not named.is_dir() and named.exists():
        return [named]
    if not (paths := base.listing.below(base.path)):
        raise InputError(f"{key}: {url} names no object. Check the URL and the credentials.")

    # `find_files` itself chooses, among empty files of the same names.
    with tempfile.TemporaryDirectory() as scratch:
        files = {_within(Path(scratch), base, path): replace(base, path=path) for path in paths}
        folders = {folder for stand_in in files for folder in stand_in.parents}
        for stand_in in files.keys() - folders:
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.write_bytes(files[stand_in].read_bytes() if stand_in.name == "state.json" else b"")
        try:
            return [files[stand_in] for stand_in in find_files(Path(scratch, pattern))]
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(base))) from None


def source_files(path: str, key: str = "data") -> list[Path]:
    """A source's files on this machine. Those of a URL are fetched into the cache."""
    return downloaded(find_remote(path, key)) if is_url(path) else find_files(path)


def downloaded(files: Sequence[AnyPath]) -> list[Path]:
    """Each file itself, or its copy in the cache, under the same name and folders."""
    copies = [_copy_of(file) if isinstance(file, RemoteFile) else file for file in files]
    if remote := [file for file in files if isinstance(file, RemoteFile)]:
        require_writable(copies[0].parent, "SAMESTEP_CACHE")
        with progress("downloading") as report, ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            for number, _ in enumerate(pool.map(_download, remote), start=1):
                report(f"{number} of {len(remote)}")
    return copies


def on_disk(folder: AnyPath) -> Path:
    """A folder itself, or its copy in the cache."""
    if isinstance(folder, Path):
        return folder
    files = [replace(folder, path=path) for path in sorted(folder.listing.below(folder.path))]

    # Named for its content, so that no file of an earlier version lies among these.
    copy = cache_folder() / _DOWNLOADS / fingerprint_of([(str(file), file.entry) for file in files])
    require_writable(copy, "SAMESTEP_CACHE")
    with locked(copy):
        if not copy.exists():
            with replacing(copy) as draft:
                for file in files:
                    file.store.download(file.path, _within(draft, folder, file.path), file.entry.size)
                    file.require_unchanged()
    return copy


def as_paths(files: Iterable[AnyPath]) -> list[Path]:
    """For code that goes by names alone."""
    return [Path(file.path) if isinstance(file, RemoteFile) else file for file in files]


def _within(folder: Path, base: RemoteFile, path: str) -> Path:
    """A key may hold any text, so `..` in one becomes a hidden name."""
    return folder.joinpath(
        *("._" if part == ".." else part for part in path.removeprefix(base.path).split("/"))
    )


def _copy_of(file: RemoteFile) -> Path:
    home = cache_folder() / _DOWNLOADS / fingerprint_of(file.store.url(file.store.root))
    return _within(home, replace(file, path=""), file.path)


def _download(file: RemoteFile) -> None:
    copy = _copy_of(file)
    version = copy.with_name(f".{copy.name}.version")
    with locked(copy):
        if copy.exists() and version.exists() and version.read_text() == file.entry.version:
            return
        version.unlink(missing_ok=True)
        with replacing(copy) as draft:
            file.store.download(file.path, draft, file.entry.size)
            file.require_unchanged()
        version.write_text(file.entry.version)
