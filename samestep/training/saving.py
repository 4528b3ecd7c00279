"""When checkpoints are written, in the foreground or beside training, and which are kept."""

import dataclasses
import math
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from samestep.checkpoint.reading import checkpoint_folders, folder_name
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.stock import stock_files
from samestep.checkpoint.writing import Snapshot, write_checkpoint
from samestep.console import warn
from samestep.errors import TrainingError
from samestep.files import flush_to_disk, remove
from samestep.parallel.layout import Layout, Slice
from samestep.parallel.world import World
from samestep.publishing.hub import Uploader
from samestep.training.job import Job
from samestep.training.progress import Progress

# Of the host's free memory, the share that the copies for a background save may take.
COPY_SHARE = 0.5


class Saver:
    """All processes make the same calls. `saved_step` is that of the checkpoint resumed from, if any."""

    def __init__(
        self,
        job: Job,
        layout: Layout,
        run: RunFolder,
        record: dict[str, Any],
        saved_step: int | None,
        uploader: Uploader | None,
    ) -> None:
        self._job, self._layout, self._run, self._record = job, layout, run, record
        self._settings = job.recipe.checkpoint
        self._uploader = uploader
        self._saved_step, self._saved_at = saved_step, time.monotonic()
        self._postponed = self._warned = False

        world = layout.world
        self._stock_files = world.on_main(lambda: stock_files(job.spec, job.corpus))
        self._background = world.in_background() if self._writes_in_background() else None
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def has_failed(self) -> bool:
        return self._error is not None

    def save_if_due(self, progress: Progress) -> None:
        self._postponed |= self._is_due(progress)
        # While steps fail, the weights are suspect, and saving them would rotate good checkpoints away.
        if self._postponed and not progress.nonfinite_streak and progress.step != self._saved_step:
            snapshot = self._snapshot(progress)
            if not self._background:
                self._write(snapshot, self._layout.world)
                return
            arguments = snapshot.copied(), self._background
            self._thread = threading.Thread(target=self._write_beside, args=arguments, daemon=True)
            self._thread.start()

    def save(self, progress: Progress) -> Path:
        """Return once this step's checkpoint is whole."""
        self.wait()
        if progress.step != self._saved_step:
            self._write(self._snapshot(progress), self._layout.world)
        return self._run.checkpoints / folder_name(progress.step)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None
        if error := self._error:
            self._error = None
            raise error

    def _is_due(self, progress: Progress) -> bool:
        settings, step, epochs_after = self._settings, progress.step, self._job.epochs_after
        late = False
        if minutes := settings.every_minutes:  # the processes' clocks differ, so they vote
            [votes] = self._layout.world.total(time.monotonic() - self._saved_at > minutes * 60)
            late = votes > 0
        return (
            late
            or (settings.keep_best and progress.best_step == step)
            or (step > 0 and settings.every > 0 and step % settings.every == 0)
            or (step > 0 and settings.every_epoch and math.floor(epochs_after(step)) > epochs_after(step - 1))
        )

    def _snapshot(self, progress: Progress) -> Snapshot:
        self.wait()
        self._saved_step, self._saved_at, self._postponed = progress.step, time.monotonic(), False

        scale = self._layout.loss_scale
        state = {key: value for key, value in self._record.items() if key not in ("format_version", "status")}
        state |= {"progress": dataclasses.asdict(progress), "loss_scale": scale and dataclasses.asdict(scale)}
        return Snapshot(state, self._job.spec.trained_shapes, self._owned(), self._stock_files)

    def _owned(self) -> list[Slice]:
        return [piece for piece in self._layout.slices() if piece.owned]

    def _write_beside(self, snapshot: Snapshot, world: World) -> None:
        try:
            self._write(snapshot, world)
        except BaseException as error:
            self._error = error

    def _write(self, snapshot: Snapshot, world: World) -> None:
        progress, began = snapshot.state["progress"], time.monotonic()
        folder = self._run.checkpoints / folder_name(progress["step"])
        try:
            world.on_main(self._flush_journals)
            write_checkpoint(folder, snapshot, world)
        except (OSError, FloatingPointError) as error:
            cause = getattr(error, "strerror", None) or error
            raise TrainingError(
                f"could not write {folder}: {cause}. Earlier checkpoints are intact."
            ) from None

        if world.is_main:
            self._warn_if_slow(time.monotonic() - began)
            if self._uploader:
                self._uploader.checkpoint(folder)
            self._rotate(progress["best_step"] if self._settings.keep_best else None)

    def _flush_journals(self) -> None:
        """After a power cut, the metrics must reach as far as the checkpoint."""
        for path in (self._run.metrics_file, self._run.samples_file):
            if path.exists():
                flush_to_disk(path)

    def _rotate(self, best_step: int | None) -> None:
        if keep := self._settings.keep:
            for step, folder in list(checkpoint_folders(self._run.checkpoints).items())[keep:]:
                if step != best_step:
                    remove(folder)

    def _warn_if_slow(self, seconds: float) -> None:
        launcher = self._job.launch.launcher
        if launcher and seconds > launcher.grace_seconds and not self._warned:
            self._warned = True
            warn(
                f"a checkpoint takes {seconds:.1f} s, but the launcher kills the run "
                f"{launcher.grace_seconds:g} s after a signal. With several processes, raise "
                "TORCH_ELASTIC_SHUTDOWN_TIMEOUT (torch 2.11 ignores it); with one, run `samestep train` "
                "without the launcher. train.stop_after_minutes needs no signal."
            )

    def _writes_in_background(self) -> bool:
        if self._settings.background != "auto":
            return self._settings.background
        world = self._layout.world
        [size] = world.total(
            sum(tensor.nbytes for piece in self._owned() for tensor in piece.tensors.values())
        )
        unfit = world.device.type == "cpu" or size > COPY_SHARE * psutil.virtual_memory().available
        return world.total(unfit) == [0]
