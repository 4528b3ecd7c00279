"""Uploads while training goes on.

A process of its own does the work. It cannot touch training's random state or hold its interpreter lock,
it may run out of memory without ending the run, and it can be ended in the middle of a transfer.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from samestep.checkpoint.run_folder import RunFolder
from samestep.config.services import Hub
from samestep.console import say, warn
from samestep.errors import first_line
from samestep.publishing.cadence import is_due, warn_if_unmet

# Checkpoints that the run has rotated away may wait for their upload up to either limit.
BACKLOG_CHECKPOINTS = 1
BACKLOG_BYTES = 2 << 30

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "ACCELERATE_", "FSDP_", "TORCHELASTIC_")


@dataclass(frozen=True)
class _Upload:
    revision: str
    checkpoint: Path | None = None  # the run's own folder; None for the final model
    size: int = 0

    @property
    def name(self) -> str:
        return self.revision if self.checkpoint else "the final model"

    @property
    def rotated_away(self) -> bool:
        return self.checkpoint is not None and not self.checkpoint.exists()


class Uploader:
    """Pushes a run's checkpoints and final model, one at a time. No method raises, and only `close` waits."""

    def __init__(self, hub: Hub, run: RunFolder, *, trust_remote_code: bool = False) -> None:
        self._trusted = trust_remote_code
        self._hub = hub
        self._run = run
        self._held = run.path / ".uploads"
        self._lock = threading.Lock()
        self._waiting: list[_Upload] = []
        self._worker = ThreadPoolExecutor(1, "samestep-upload")
        self._process: subprocess.Popen[str] | None = None
        self._closed = False
        self._warned = {""}
        shutil.rmtree(self._held, ignore_errors=True)  # left by a run that was killed

        from samestep.checkpoint.reading import checkpoint_folders  # imports torch, which `push` may not need

        self._previous = max(checkpoint_folders(run.checkpoints), default=0)
        if hub.every:
            warn_if_unmet(run.recipe())

    def checkpoint(self, folder: Path) -> None:
        """If it is due, push a checkpoint to a branch of its name. The folder may then be deleted at once."""
        previous, self._previous = self._previous, int(folder.name.removeprefix("step-"))
        if is_due(self._hub, self._previous, previous):
            self._add(_Upload(folder.name, folder))

    def final(self) -> None:
        """Push the run's `model/` to main, ahead of any checkpoint that waits."""
        self._add(_Upload("main"))

    def close(self, *, wait: bool) -> None:
        """Finish the uploads, or give them up at once and say how to make them later."""
        try:
            if wait and (self._waiting or self._process):
                say(f"Waiting for uploads to {self._hub.repo_id}.")
            self._worker.shutdown(wait)
        finally:
            with self._lock:
                self._closed = True
                if process := self._process:
                    process.kill()
            self._worker.shutdown()
            shutil.rmtree(self._held, ignore_errors=True)

    def _add(self, job: _Upload) -> None:
        if not self._hub.repo_id or self._closed:
            return
        try:
            self._held.mkdir(exist_ok=True)
            if job.checkpoint:
                if (self._held / job.revision).exists():
                    return  # already on its way
                job = _Upload(job.revision, job.checkpoint, _hold(job.checkpoint, self._held / job.revision))

            with self._lock:
                self._waiting.insert(len(self._waiting) if job.checkpoint else 0, job)
                dropped = self._trim_backlog()
            self._worker.submit(self._push_next)
        except Exception as error:
            self._give_up(job, first_line(error))
            return
        for late in dropped:
            self._give_up(late, "uploads are slower than checkpoints")

    def _trim_backlog(self) -> list[_Upload]:
        """Drop the oldest of the waiting checkpoints that take disk space for the upload's sake alone."""
        backlog = [job for job in self._waiting if job.rotated_away]
        dropped = []
        while len(backlog) > BACKLOG_CHECKPOINTS and sum(job.size for job in backlog) > BACKLOG_BYTES:
            dropped.append(backlog.pop(0))
            self._waiting.remove(dropped[-1])
        return dropped

    def _push_next(self) -> None:
        with self._lock:
            if not self._waiting:  # it was dropped
                return
            job = self._waiting.pop(0)
        try:
            say(f"Pushed {job.name} to {self._upload(job)}")
            self._release(job)
        except Exception as error:
            self._give_up(job, "the run has stopped" if self._closed else first_line(error))
        if not self._waiting:  # the next checkpoint may be hours away, so give the process's memory back
            self._end_process()

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _upload(self, job: _Upload) -> str:
        with self._lock:
            if self._closed:
                raise InterruptedError
            process = self._process = self._process or _start_process()
        assert process.stdin and process.stdout

        request = {
            "hub": self._hub.model_dump(),
            "run": str(self._run.path),
            "checkpoint": job.checkpoint and str(self._held / job.revision),
            "revision": job.revision,
            "scratch": str(self._held),
            "trust_remote_code": self._trusted,
        }
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=process.stdin, flush=True)
        for line in process.stdout:
            if line.startswith('{"url"'):
                answer = json.loads(line)
                if answer["warning"] not in self._warned:
                    self._warned.add(answer["warning"])
                    warn(answer["warning"])
                return answer["url"]
            if line.startswith('{"error"'):
                raise ConnectionError(json.loads(line)["error"])

        self._end_process()
        for unfinished in self._held.glob(".upload-*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        raise ChildProcessError(f"the uploading process ended with status {process.returncode}")

    def _give_up(self, job: _Upload, reason: str) -> None:
        words = ["samestep", "push", str(self._run.path), self._hub.repo_id or ""]
        if job.checkpoint:
            words += ["--step", job.revision.removeprefix("step-").lstrip("0") or "0"]
        words += ["--trust-remote-code"] * self._trusted
        later = "" if job.rotated_away else f" To push it later: {shlex.join(words)}"
        warn(f"{job.name} was not pushed: {reason.rstrip('.')}.{later}")
        self._release(job)

    def _release(self, job: _Upload) -> None:
        shutil.rmtree(self._held / job.revision, ignore_errors=True)


def _hold(checkpoint: Path, links: Path) -> int:
    """Keep a checkpoint's files alive without copying them. Returns their size."""
    shutil.copytree(checkpoint, links, copy_function=_link)
    return sum(file.stat().st_size for file in links.rglob("*"))


def _link(file: str, link: str) -> None:
    try:
        os.link(file, link)
    except OSError:
        # Mounted buckets have no hard links. There the upload has until the run deletes this checkpoint.
        Path(link).symlink_to(Path(file).absolute())


def _start_process() -> subprocess.Popen[str]:
    """It is no rank of the run, and takes neither a GPU nor more than one core."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(_LAUNCHER_VARIABLES)}
    environment |= {
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "samestep.publishing.upload"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=environment,
        start_new_session=True,  # Ctrl-C is for the trainer, which decides what becomes of the uploads
    )
