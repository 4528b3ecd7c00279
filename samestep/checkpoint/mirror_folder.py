"""What a mirror holds, and how checkpoints get in and out of it.

    mirror.json                             the run's id, and which checkpoints are whole and current
    run.json, metrics.jsonl, samples.jsonl  they reach at least as far as every listed checkpoint
    checkpoints/step-00000100/              as in the run folder

Only what `mirror.json` lists counts. It is replaced in one go, after the files that it names are there and
before those that it drops are deleted. A checkpoint is known by its index's checksum, and not by its step,
which a rollback uses again.
"""

import tempfile
from multiprocessing.pool import ThreadPool  # an executor's threads would hold up the process's exit
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from samestep.checkpoint.reading import INDEX, Checkpoint, Damaged, folder_name
from samestep.checkpoint.run_folder import RunFolder, parse_record
from samestep.config.urls import MIRROR_SCHEMES, require_usable_url
from samestep.data.storage import Missing, StorageError, Store
from samestep.errors import InputError

KEY = "checkpoint.mirror"
CATALOG = "mirror.json"

_NAMES = RunFolder(Path())
RECORDS = [path.name for path in (_NAMES.record_file, _NAMES.metrics_file, _NAMES.samples_file)]
_CHECKPOINTS = _NAMES.checkpoints.name
_FILES_AT_ONCE = 4


class Listed(BaseModel):
    folder: Annotated[str, Field(pattern=r"^step-\d+(-[0-9a-f]+)?$")]
    xxh3: str
    milestone: bool = False


class Catalog(BaseModel):
    format_version: Literal[1] = 1
    run_id: str | None = None
    checkpoints: dict[int, Listed] = {}
    abandoned: set[str] = set()  # so that a disk which still holds one does not bring it back

    def without(self, abandoned: set[str]) -> "Catalog":
        kept = {step: listed for step, listed in self.checkpoints.items() if listed.xxh3 not in abandoned}
        return Catalog(run_id=self.run_id, checkpoints=kept, abandoned=self.abandoned | abandoned)


class MirrorFolder:
    def __init__(self, url: str) -> None:
        require_usable_url(url, KEY, MIRROR_SCHEMES)
        self._url, self._store = url, Store(url, KEY)
        self.is_closed = False  # then nothing more is written, since another job may have the run

    def require_apart(self, run_dir: Path) -> None:
        there, here = Path(self._store.root).resolve(), run_dir.resolve()
        if self._store.is_local and (there.is_relative_to(here) or here.is_relative_to(there)):
            raise InputError(f"{KEY}: {self._url} overlaps run_dir. Choose a folder on another disk.")

    def stored_catalog(self) -> Catalog:
        """Writes nothing, and raises `Missing` for a place that is no mirror."""
        try:
            return Catalog.model_validate_json(self._store.read(self._at(CATALOG)))
        except ValidationError:
            raise InputError(f"{KEY}: {self._url}/{CATALOG} is damaged, or needs a newer samestep.") from None

    def catalog(self) -> Catalog:
        """As it is now. An empty place becomes a mirror, and one with a run's own files is refused."""
        try:
            return self.stored_catalog()
        except Missing:
            if any(self._store.find(self._at(name)) for name in [*RECORDS, _CHECKPOINTS]):
                raise InputError(
                    f"{KEY}: {self._url} holds a run's files but no {CATALOG}. Choose an empty folder."
                ) from None
        self.commit(empty := Catalog())
        return empty

    def commit(self, catalog: Catalog) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, CATALOG)).write_text(catalog.model_dump_json(indent=2))
            self._send(file, CATALOG)

    def record(self) -> dict[str, Any]:
        name = _NAMES.record_file.name
        return parse_record(self._store.read(self._at(name)), f"{KEY}: {self._url}/{name}")

    def upload_records(self, folder: Path) -> None:
        for name in RECORDS:
            if (folder / name).exists():
                self._send(folder / name, name)

    def download_records(self, folder: Path) -> None:
        for name in RECORDS:
            if entry := self._store.entry(self._at(name)):
                self._store.download(self._at(name), folder / name, entry.size)

    def upload(self, checkpoint: Checkpoint, catalog: Catalog) -> None:
        """Copy a checkpoint, and enter it in `catalog`, which is yet to be committed."""
        step, digest = step_of(checkpoint), digest_of(checkpoint)
        listed = catalog.checkpoints.get(step)
        if listed and listed.xxh3 == digest:
            return
        if damage := checkpoint.damage():
            raise Damaged(f"{checkpoint.path.name} is damaged ({damage}).")

        # One that is listed stays whole until its successor is.
        folder = f"{folder_name(step)}-{digest[:8]}" if listed else folder_name(step)

        def send(name: str) -> None:
            self._send(checkpoint.path / name, _CHECKPOINTS, folder, name)

        with ThreadPool(_FILES_AT_ONCE) as pool:
            pool.map(send, checkpoint.index["files"], chunksize=1)
        send(INDEX)

        catalog.checkpoints[step] = Listed(folder=folder, xxh3=digest, milestone=is_milestone(checkpoint))
        catalog.abandoned.discard(digest)
        if listed:
            catalog.abandoned.add(listed.xxh3)

    def download(self, listed: Listed, folder: Path) -> Checkpoint:
        """Raises `Damaged` unless it arrives as it was written."""
        there = self._store.find(source := self._at(_CHECKPOINTS, listed.folder))

        def fetch(name: str) -> None:
            if entry := there.get(f"{source}/{name}"):
                self._store.download(f"{source}/{name}", folder / name, entry.size)

        fetch(INDEX)
        if digest_of(checkpoint := Checkpoint.open(folder)) != listed.xxh3:
            raise Damaged(f"{INDEX} is another checkpoint's")
        with ThreadPool(_FILES_AT_ONCE) as pool:
            pool.map(fetch, checkpoint.index["files"], chunksize=1)
        if damage := checkpoint.damage():
            raise Damaged(damage)
        return checkpoint

    def delete_unlisted(self, catalog: Catalog) -> None:
        parent = self._at(_CHECKPOINTS)
        folders = {name.removeprefix(f"{parent}/").partition("/")[0] for name in self._store.find(parent)}
        for folder in folders - {listed.folder for listed in catalog.checkpoints.values()}:
            if folder.startswith("step-") and not self.is_closed:
                self._store.remove(f"{parent}/{folder}/{INDEX}")  # so that no rest of it looks whole
                self._store.remove(f"{parent}/{folder}")

    def _send(self, file: Path, *names: str) -> None:
        if self.is_closed:
            raise StorageError("the run has ended.")
        self._store.upload(file, self._at(*names))

    def _at(self, *names: str) -> str:
        return "/".join([self._store.root, *names])


def digest_of(checkpoint: Checkpoint) -> str:
    return checkpoint.index["xxh3"]


def step_of(checkpoint: Checkpoint) -> int:
    return checkpoint.state["progress"]["step"]


def is_milestone(checkpoint: Checkpoint) -> bool:
    """By the `keep_every` that it was written under, which a resume may change or leave out."""
    every, step = checkpoint.state["recipe"]["checkpoint"].get("keep_every"), step_of(checkpoint)
    return bool(every and step and step % every == 0)
