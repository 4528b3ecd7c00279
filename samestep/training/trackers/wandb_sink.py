"""Weights & Biases, through Accelerate's tracker. No other file uses the client, or its private names."""

import os
import shlex
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import psutil

from samestep.checkpoint.run_folder import RunFolder
from samestep.config import Recipe
from samestep.config.services import Wandb, sweep_trial
from samestep.console import say, warn
from samestep.errors import InputError, first_line
from samestep.training.trackers.feed import NO_STEP, SampleRow

# Time to close the local log, on top of the time allowed for uploads.
GRACE_SECONDS = 15.0
TEARDOWN_SECONDS = 5.0
SERVICE_NAME = "wandb-core"


def wandb_is_on(section: Wandb) -> bool:
    wanted = section.project or sweep_trial()
    return bool(wanted) and "disabled" not in (section.mode, os.environ.get("WANDB_MODE"))


def check_wandb(section: Wandb) -> None:
    import wandb

    session = _Session()
    try:
        wandb.Settings(project=section.project, run_tags=section.tags)
        ready = (
            _mode(section) in ("offline", "disabled")
            or wandb.run is not None  # beside a run of the caller's, `login` is always false
            or wandb.login(prompt=False, verify=False)
        )
    except (wandb.Error, ValueError) as error:
        reason = error.errors()[0]["msg"] if hasattr(error, "errors") else first_line(error)
        raise InputError(f"wandb: {reason.removeprefix('Value error, ').rstrip('.')}.") from None
    finally:
        session.end()

    if not ready:
        raise InputError(
            "wandb.project is set, but you are not logged in to W&B. Run `wandb login` or set "
            "WANDB_API_KEY; or set wandb.mode=offline to keep the records on this machine."
        )


def _mode(section: Wandb) -> str:
    """The recipe's mode; `online` yields to the environment and to `wandb offline`."""
    from wandb.sdk.wandb_setup import singleton

    mode = singleton().settings.mode if section.mode == "online" else section.mode
    return {"dryrun": "offline", "run": "online"}.get(mode, mode)


class WandbSink:
    name: ClassVar[str] = "W&B"

    def __init__(self, recipe: Recipe, run: RunFolder) -> None:
        import wandb
        from accelerate.tracking import WandBTracker

        section, record, path = recipe.wandb, run.record(), run.path.absolute()
        self.folder = path / "wandb"
        self.destination = sweep_trial() or f"{section.entity or ''}/{section.project}/{record['run_id']}"
        self.patience = section.timeout + GRACE_SECONDS
        self._section = section
        self._step = self._row = NO_STEP

        # In a sweep, the client takes these from the agent, and the caller may have begun the trial's run.
        project, entity, run_id = (
            (None,) * 3 if sweep_trial() else (section.project, section.entity, record["run_id"])
        )
        self._borrowed = bool(sweep_trial() and wandb.run)

        facts = {key: record.get(key) for key in ("layout", "processes", "parameters", "steps")}
        self._tracker = WandBTracker(
            project,
            id=run_id,
            entity=entity,
            name=section.name or os.environ.get("WANDB_NAME") or path.name,
            group=section.group,
            tags=section.tags or None,
            notes=section.notes,
            config={**recipe.model_dump(mode="json"), "run": facts},
            dir=path,
            resume="allow",
            reinit="return_previous" if self._borrowed else "create_new",  # else the caller's stays as it is
            settings={
                "console": "off",  # it would wrap the streams under the progress bar
                "silent": True,
                "use_dot_wandb": False,
                "init_timeout": section.timeout,
                "finish_timeout": section.timeout,
                "finish_timeout_raises": True,
            },
        )
        self._session = _Session(self.folder)

    def start(self, written: int) -> int:
        run = self._open()
        if run.disabled:
            raise RuntimeError("it is turned off here; `wandb enabled` turns it on")

        # W&B drops a row unless its own counter rises, so charts use the run's step instead.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        self._row = run.step - 1

        if run.offline:
            say(f"W&B is offline. To upload: wandb sync {shlex.quote(str(self.folder))}/offline-run-*")
            return written
        say(f"W&B: {run.url}")
        return int(run.summary.get("step", NO_STEP))

    def log(self, step: int, values: dict[str, float]) -> None:
        self._tracker.log(values, step=self._row_of(step))

    def log_samples(self, step: int, new: Sequence[SampleRow], earlier: Sequence[SampleRow]) -> None:
        rows = [list(row) for row in [*earlier, *new]]
        self._tracker.log_table("samples", list(SampleRow._fields), rows, step=self._row_of(step))

    def finish(self, *, failed: bool) -> None:
        if self._borrowed:
            return
        try:
            self._tracker.tracker.finish(exit_code=int(failed))
        except TimeoutError:
            folder = shlex.quote(self._tracker.tracker.settings.sync_dir)
            warn(f"W&B did not take the last records in time. To upload them: wandb sync {folder}")

    def release(self) -> None:
        self._session.end()

    def _open(self) -> Any:
        import wandb

        self._tracker.init_kwargs["mode"] = mode = _mode(self._section)
        try:
            self._tracker.start()
        except (wandb.Error, TimeoutError) as error:
            if mode == "offline":
                raise
            warn(f"W&B cannot be used online: {first_line(error)}")
            self._session.stop_service()  # the failed attempt holds the run's id
            self._tracker.init_kwargs["mode"] = "offline"
            self._tracker.start()
        return self._tracker.tracker

    def _row_of(self, step: int) -> int:
        """W&B's own counter for a step: equal to it, until steps done again push it ahead."""
        if step != self._step:
            self._step, self._row = step, max(step, self._row + 1)
        return self._row


class _Session:
    """Leaves the process as it found it. A service that the caller had started is used and left alone.

    The client starts its service in a session of its own, out of reach of Ctrl-C, and the service ends by
    itself if this process is killed.
    """

    def __init__(self, folder: Path | None = None) -> None:
        import wandb

        self._teardown = wandb.teardown
        self._owned = "WANDB_SERVICE" not in os.environ

        # Unless it is silent, `login` asks the server for a name to greet.
        wanted = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
        if folder:  # these have no setting; unset, tables and logs pile up in the home folder
            wanted |= {"WANDB_DATA_DIR": str(folder / "data"), "WANDB_CACHE_DIR": str(folder / "cache")}
        self._variables = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(self._variables)

    def stop_service(self) -> None:
        """Ask the service to end, and kill it if it does not: the client would wait for ever at exit."""
        if not self._owned:
            return

        asking = threading.Thread(target=self._ask_to_end, daemon=True)
        asking.start()
        try:
            asking.join(TEARDOWN_SECONDS)
        finally:
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if child.name() == SERVICE_NAME:
                        child.kill()
                        child.wait(TEARDOWN_SECONDS)
            os.environ.pop("WANDB_SERVICE", None)  # or the next run would look for the dead service

    def end(self) -> None:
        try:
            self.stop_service()
        finally:
            for name in self._variables:
                os.environ.pop(name, None)

    def _ask_to_end(self) -> None:
        with suppress(Exception, SystemExit):  # it exits with the status of a service that died
            self._teardown()
