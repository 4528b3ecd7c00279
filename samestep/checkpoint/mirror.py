"""Keeping a copy of a run in a bucket or on another disk, and resuming from it on an empty machine."""

import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.checkpoint.mirror_folder import KEY, RECORDS, Catalog, Listed, MirrorFolder, digest_of, step_of
from samestep.checkpoint.reading import Checkpoint, Damaged, checkpoint_folders, folder_name
from samestep.checkpoint.run_folder import RunFolder
from samestep.console import say, warn
from samestep.data.storage import Missing, StorageError, Unreachable
from samestep.errors import InputError, first_line
from samestep.files import remove, write_json

_ABANDONED = ".mirror-abandoned.json"
_SECONDS_BETWEEN_TRIES = 30
_CLOSING_SECONDS = 3600
_HURRIED_SECONDS = 20  # a launcher kills the run 30 s after a signal


@dataclass(frozen=True)
class _Push:
    """The run as it stood at one moment, safe from rotation and rollback."""

    folder: Path  # with copies of run.json and the journals
    checkpoints: list[Checkpoint]  # the newest, then those that it needs


class Mirror:
    """For the main process. Once `restore` has returned, no method raises for the mirror's sake."""

    def __init__(self, url: str, run: RunFolder) -> None:
        self._url, self._run, self._remote = url, run, MirrorFolder(url)
        self._scratch = run.path / ".mirror"

        self._changed = threading.Condition()
        self._seen: dict[str, int] = {}  # the step of each checkpoint that the run folder has held
        self._abandoned: set[str] = set()
        self._waiting: _Push | None = None
        self._is_accepted = self._is_due = self._is_closing = self._is_behind = False
        self._thread: threading.Thread | None = None

    def check(self, is_this_run: Callable[[dict[str, Any]], bool] = bool) -> None:
        """Refuse a mirror that cannot be written, or is another run's. An outage is for `restore` to judge.

        An empty run folder has no id to go by. Then `is_this_run` judges the mirror's `run.json`.
        """
        self._remote.require_apart(self._run.path)
        try:
            would_take_over = self._catalog().checkpoints and not self._run_id()
            if would_take_over and not is_this_run(self._remote.record()):
                raise self._another_run(" To move that run here, change nothing but run_dir.")
        except Unreachable:
            return
        except StorageError as error:
            raise InputError(f"{KEY}: {error} Check the URL and the credentials.") from None

    def restore(self) -> int | None:
        """Fetch the newest whole checkpoint, if the run folder has none as new, and return its step.

        Call it under the run folder's lock, before the run looks at the folder.
        """
        remove(self._scratch)
        self._abandoned = _abandoned_in(self._run)

        fetched = None
        try:
            fetched = self._restore()
        except StorageError as error:
            if not self._drop_abandoned():
                raise InputError(
                    f"{KEY}: {error} It may hold this run, so the run does not start from step 0. Run "
                    f"again once it answers, or unset {KEY}."
                ) from None
            warn(f"{KEY}: {error} The run goes on from its own folder.")
        finally:
            remove(self._scratch)
            self._seen |= {digest_of(held): step for step, held in self._held().items()}

        self._is_accepted = True
        return fetched

    def push(self, folder: Path) -> None:
        """Copy the run's newest checkpoint, with run.json and the journals, in the background."""
        try:
            newest = Checkpoint.open(folder)
            push = self._pinned(newest)
        except (OSError, InputError) as error:
            self._is_behind = True
            warn(f"{KEY}: {folder} is not copied ({first_line(error)}).")
            return

        with self._changed:
            self._seen[digest_of(newest)] = step_of(newest)
            self._abandoned.discard(digest_of(newest))
            self._abandon_after(step_of(newest))
            overtaken, self._waiting = self._waiting, push
            self._wake()
        if overtaken:
            shutil.rmtree(overtaken.folder, ignore_errors=True)

    def roll_back(self, step: int) -> None:
        """Never resume from the checkpoints after `step`. Call it before they are deleted."""
        with self._changed:
            self._abandon_after(step)
            self._wake()

    def close(self, wait: bool) -> bool:
        """Copy the run as it ends, and return whether the mirror has it. Unless `wait`, be brief."""
        if not self._is_accepted:  # it was refused, so nothing may be written there
            return False
        if self._run.record_file.exists() and (folders := checkpoint_folders(self._run.checkpoints)):
            self.push(folders[max(folders)])

        with self._changed:
            self._is_closing = True
            self._changed.notify()
        try:
            if self._thread:
                self._thread.join(_CLOSING_SECONDS if wait else _HURRIED_SECONDS)
        finally:
            self._remote.is_closed = True
            shutil.rmtree(self._scratch, ignore_errors=True)

        if is_behind := self._is_behind or bool(self._thread and self._thread.is_alive()):
            warn(f"{KEY}: {self._url} is behind {self._run.path}. The same command brings it up to date.")
        return not is_behind

    # Restoring

    def _restore(self) -> int | None:
        catalog = self._catalog().without(self._abandoned)
        self._abandoned = set(catalog.abandoned)
        held = self._drop_abandoned()
        if not catalog.checkpoints or self._is_anothers_folder():
            return None

        whole = next((step for step, checkpoint in held.items() if not checkpoint.damage()), -1)
        newer = sorted((step for step in catalog.checkpoints if step > whole), reverse=True)
        newest = next(filter(None, (self._fetched(catalog, step) for step in newer)), None)
        if not newest and not held:
            raise InputError(
                f"{KEY}: {self._url} has no whole checkpoint left. Restore one from a copy, or empty it "
                "to train from the start."
            )
        if not newest:
            self._note_abandoned(catalog.checkpoints[step].xxh3 for step in newer)
            return None

        needed = [
            self._fetched(catalog, step)
            for step in _needed_steps(newest) & catalog.checkpoints.keys()
            if step not in held or digest_of(held[step]) != catalog.checkpoints[step].xxh3
        ]
        self._install([*filter(None, needed), newest])
        self._note_abandoned(catalog.checkpoints[step].xxh3 for step in newer if step > step_of(newest))
        say(f"Fetched step {step_of(newest)} from {self._url}.")
        return step_of(newest)

    def _drop_abandoned(self) -> dict[int, Checkpoint]:
        """Finish a rollback that was cut short, or made on another machine. Returns what is left."""
        for held in self._held().values():
            if digest_of(held) in self._abandoned:
                remove(held.path)
        return self._held()

    def _is_anothers_folder(self) -> bool:
        """The run refuses such a folder, so nothing in it may be overwritten."""
        run = self._run
        is_used = any(path.exists() for path in (run.model, run.metrics_file, run.samples_file))
        return is_used and not run.record_file.exists() and not self._held()

    def _fetched(self, catalog: Catalog, step: int) -> Checkpoint | None:
        """In the scratch folder, unless it is damaged."""
        try:
            return self._remote.download(catalog.checkpoints[step], self._scratch / folder_name(step))
        except Damaged as error:
            warn(f"{KEY}: step {step} in {self._url} is damaged ({error}), and is passed over.")
            remove(self._scratch / folder_name(step))
            return None

    def _install(self, checkpoints: list[Checkpoint]) -> None:
        """The newest comes last, so that a start after a kill fetches all of it again."""
        self._remote.download_records(self._scratch)
        remove(self._run.model)  # of an earlier end, which the fetched run.json would pass off as the last
        for name in RECORDS:
            if (self._scratch / name).exists():
                (self._scratch / name).replace(self._run.path / name)

        self._run.checkpoints.mkdir(exist_ok=True)
        for checkpoint in checkpoints:
            remove(target := self._run.checkpoints / checkpoint.path.name)
            checkpoint.path.rename(target)

    # Pushing

    def _pinned(self, newest: Checkpoint) -> _Push:
        self._scratch.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        for name in RECORDS:
            if (self._run.path / name).exists():
                shutil.copyfile(self._run.path / name, folder / name)

        checkpoints = [newest]
        for step in _needed_steps(newest):
            with suppress(Damaged):
                checkpoints.append(Checkpoint.open(self._run.checkpoints / folder_name(step)))
        return _Push(folder, [_linked(checkpoint, folder) for checkpoint in checkpoints])

    def _abandon_after(self, step: int) -> None:
        self._note_abandoned([digest for digest, later in self._seen.items() if later > step])

    def _note_abandoned(self, digests: Iterable[str]) -> None:
        """On disk too, since the run may be killed before the mirror hears of it."""
        if new := set(digests) - self._abandoned:
            self._abandoned = self._abandoned | new
            with suppress(OSError):
                write_json(self._run.path / _ABANDONED, sorted(self._abandoned))

    def _wake(self) -> None:
        self._is_due = True
        self._changed.notify()
        if not self._thread:
            self._thread = threading.Thread(target=self._work, name="samestep-mirror", daemon=True)
            self._thread.start()

    def _work(self) -> None:
        push: _Push | None = None
        while not self._remote.is_closed:
            with self._changed:
                pause = _SECONDS_BETWEEN_TRIES if self._is_behind else None
                self._changed.wait_for(lambda: self._is_due or self._is_closing, pause)
                if self._is_closing and not self._is_due:
                    return
                if push and self._waiting:
                    shutil.rmtree(push.folder, ignore_errors=True)
                push, self._waiting, self._is_due = self._waiting or push, None, False

            try:
                self._sync(push)
            except Exception as error:  # whatever it is, training goes on
                if not self._is_behind and not self._remote.is_closed:
                    warn(f"{KEY}: {first_line(error)} Training goes on, and the copy is tried again.")
                self._is_behind = True
                continue

            if self._is_behind:
                say(f"{KEY}: {self._url} has caught up.")
            if push:
                shutil.rmtree(push.folder, ignore_errors=True)
            push, self._is_behind = None, False

    def _sync(self, push: _Push | None) -> None:
        # The abandoned go first: the journals that follow no longer lead to them.
        found = self._catalog()
        catalog = found.without(self._abandoned)
        if catalog != found:
            self._commit(catalog)
        if not push or digest_of(newest := push.checkpoints[0]) in self._abandoned:
            return
        if (furthest := max(catalog.checkpoints, default=0)) > step_of(newest):
            raise StorageError(
                f"{self._url} holds step {furthest}, and is left alone until the run is there."
            )

        self._remote.delete_unlisted(catalog)
        self._remote.upload(newest, catalog)
        for needed in push.checkpoints[1:]:
            with suppress(Damaged):
                self._remote.upload(needed, catalog)
        self._remote.upload_records(push.folder)

        kept = _kept_steps(newest, catalog.checkpoints) | checkpoint_folders(self._run.checkpoints).keys()
        catalog.checkpoints = {step: listed for step, listed in catalog.checkpoints.items() if step in kept}
        catalog.run_id = self._run.record()["run_id"]
        self._commit(catalog)
        self._remote.delete_unlisted(catalog)

        self._catch_up(catalog, step_of(newest))

    def _catch_up(self, catalog: Catalog, newest: int) -> None:
        """Copy what an outage or a slow link passed over. It is not pinned, so it may vanish meanwhile."""
        for step, folder in checkpoint_folders(self._run.checkpoints).items():
            if step < newest and step not in catalog.checkpoints:
                try:
                    self._remote.upload(Checkpoint.open(folder), catalog)
                except (Damaged, Missing, FileNotFoundError):
                    continue
                self._commit(catalog)

    # Both

    def _catalog(self) -> Catalog:
        """Refuses another run's."""
        catalog = self._remote.catalog()
        if catalog.checkpoints and self._run_id() not in (None, catalog.run_id):
            raise self._another_run()
        return catalog

    def _commit(self, catalog: Catalog) -> None:
        self._remote.commit(catalog.without(self._abandoned))

    def _run_id(self) -> str | None:
        if self._run.record_file.exists():
            return self._run.record()["run_id"]
        return next((held.state.get("run_id") for held in self._held().values()), None)

    def _held(self) -> dict[int, Checkpoint]:
        """The run folder's checkpoints that have an index, the newest first."""
        held = {}
        for step, folder in checkpoint_folders(self._run.checkpoints).items():
            with suppress(Damaged):
                held[step] = Checkpoint.open(folder)
        return held

    def _another_run(self, advice: str = "") -> InputError:
        return InputError(f"{KEY}: {self._url} holds another run. Give each run a mirror of its own.{advice}")


def with_mirrored(run: RunFolder, scratch: Path, step: int | None, count: int = 1) -> dict[int, Path]:
    """A run's checkpoints by step, the newest first. After a move to a new disk, it lacks the older ones.

    Those of the last `count` up to `step` that only its mirror has are fetched into `scratch`.
    """
    held = checkpoint_folders(run.checkpoints)
    if not held or not run.record_file.is_file() or (count == 1 and step in (None, *held)):
        return held
    if not (url := run.recipe().checkpoint.mirror):
        return held

    try:
        catalog = (remote := MirrorFolder(url)).stored_catalog().without(_abandoned_in(run))
        listed = catalog.checkpoints if catalog.run_id == run.record()["run_id"] else {}
        last = max(held) if step is None else step
        known = sorted((at for at in {*held, *listed} if at <= min(last, max(held))), reverse=True)
        for at in known[:count] if last in known else []:
            if at not in held:
                say(f"Fetching step {at} from {url}.")
                held[at] = remote.download(listed[at], scratch / folder_name(at)).path
    except InputError as error:
        warn(f"{run.path} may have more checkpoints in its mirror, which was not read: {error}")
    return dict(sorted(held.items(), reverse=True))


def _abandoned_in(run: RunFolder) -> set[str]:
    with suppress(FileNotFoundError):
        return set(json.loads((run.path / _ABANDONED).read_bytes()))
    return set()


def _needed_steps(checkpoint: Checkpoint) -> set[int]:
    """Of the other checkpoints that a run which resumes from this one may turn to."""
    progress = checkpoint.state["progress"]
    named = {progress.get("best_step"), (progress.get("guard") or {}).get("healthy_step")}
    return {step for step in named if step is not None and step != progress["step"]}


def _kept_steps(newest: Checkpoint, steps: dict[int, Listed]) -> set[int]:
    """By the recipe, since a new disk lacks checkpoints that were never rotated away."""
    settings, ordered = newest.state["recipe"]["checkpoint"], sorted(steps, reverse=True)
    every = settings.get("keep_every")
    milestones = [step for step in ordered if steps[step].milestone or (every and step % every == 0)]
    return {*ordered[: settings["keep"] or None], *milestones, *_needed_steps(newest)}


def _linked(checkpoint: Checkpoint, parent: Path) -> Checkpoint:
    """Under hard links, which outlast rotation. On a file system without them, where it lies."""
    with suppress(OSError):
        folder = shutil.copytree(checkpoint.path, parent / checkpoint.path.name, copy_function=os.link)
        return Checkpoint(folder, checkpoint.index)
    return checkpoint
