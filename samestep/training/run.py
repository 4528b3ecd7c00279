"""A run from its start, or its resumption, to its end."""

import shlex
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from samestep.config import Overrides, RecipeLike, load_recipe
from samestep.console import is_main_process, say, warn
from samestep.errors import InputError, TrainingError, first_line
from samestep.files import require_writable
from samestep.parallel.launch import read_launch
from samestep.parallel.scoring import LayoutScorer
from samestep.parallel.team import Team, joined
from samestep.publishing.hub import Uploader, check_access
from samestep.publishing.plot import plot
from samestep.runs.export import export_checkpoint
from samestep.runs.folder import RunFolder
from samestep.training.identity import changes_since, identity_of
from samestep.training.job import Job, open_job, require_compiler
from samestep.training.loop import train_steps
from samestep.training.record import earlier_record, holding, new_record, set_status
from samestep.training.reporting import Reporter
from samestep.training.resuming import Start, find_start, rewind
from samestep.training.saving import Saver
from samestep.training.starting import (
    agreed_split,
    announce,
    ready_layout,
    require_same_everywhere,
    require_shared,
)
from samestep.training.stops import Stopped, Stops
from samestep.training.trackers import Trackers, check_trackers


@dataclass(frozen=True)
class TrainResult:
    """How a call of `train` ended."""

    run_dir: Path
    status: Literal["finished", "stopped"]
    step: int
    metrics: dict[str, Any]  # the last line of metrics.jsonl


def train(recipe: RecipeLike = None, overrides: Overrides = ()) -> TrainResult:
    """Train, or resume if the recipe's `run_dir` holds this run. Under `accelerate launch`, use its layout.

    Raises `InputError`, before the first step, for what cannot be used, and `TrainingError` if the run fails.
    """
    began, chosen = time.monotonic(), load_recipe(recipe, overrides)
    launch, run = read_launch(chosen), RunFolder(Path(chosen.run_dir).expanduser())
    require_writable(run.path, "run_dir")
    if is_main_process():
        check_trackers(chosen)
        check_access(chosen.hub, dry_run=True)

    job = open_job(chosen, launch)
    job.blueprint.open_weights()
    require_compiler(job)

    minutes = chosen.train.stop_after_minutes
    with joined(launch) as team, ExitStack() as on_main:
        with Stops(launch.launcher, minutes and began + 60 * minutes) as stops:
            team.on_main(lambda: on_main.enter_context(holding(run)))
            result = _resume_or_start(job, team, run, stops, on_main)
        team.on_main(on_main.close)  # waits for uploads, which Ctrl-C can now cut short
        return result


def _resume_or_start(job: Job, team: Team, run: RunFolder, stops: Stops, on_main: ExitStack) -> TrainResult:
    identity = identity_of(job)
    require_same_everywhere(job, identity, team)

    before = team.on_main(lambda: earlier_record(run))
    has_model = before is not None and team.on_main(run.model.is_dir)
    if before and has_model:
        notices = changes_since(before, job, identity)
        if before["status"] == "finished" and job.steps == before["steps"]:
            unused = f" Nothing is trained with the changes ({'; '.join(notices)})." if notices else ""
            say(f"{run.path} is already finished, at step {job.steps}. A greater length reopens it.{unused}")
            return TrainResult(
                run.path, "finished", job.steps, team.on_main(lambda: (run.metrics() or [{}])[-1])
            )

    start = find_start(run, team)
    if start.checkpoint:
        notices, step = changes_since(start.state, job, identity), start.progress().step
        if job.steps < step:
            raise InputError(f"train.steps: {job.steps} is fewer than the {step} that {run.path} has taken.")
        say("\n".join([f"Resuming from step {step}.", *(f"notice: {notice}" for notice in notices)]))
    elif has_model:
        raise InputError(f"run_dir: {run.path} has no checkpoint left to go on from. Choose a new run_dir.")
    elif before:
        say(f"{run.path} has no checkpoint, so the run starts from step 0.")

    team.on_main(lambda: check_access(job.recipe.hub))
    run_id = (start.state or before or {}).get("run_id")
    return _train(
        job, team, run, stops, on_main, start, partial(new_record, job, identity=identity, run_id=run_id)
    )


def _train(
    job: Job, team: Team, run: RunFolder, stops: Stops, on_main: ExitStack, start: Start, make_record: Any
) -> TrainResult:
    split, progress = agreed_split(job, team, start.state), start.progress()
    layout = ready_layout(job, team, split, start)
    announce(job, layout)
    if progress.step == job.steps and start.state["steps"] != job.steps:
        progress.reported = False  # the run was shortened to here, so this step owes the last evaluation

    record = team.on_main(lambda: make_record(split))
    team.on_main(lambda: set_status(run, record, "running"))
    team.each(lambda: require_shared(run, record["run_id"]))
    team.on_main(lambda: rewind(run, start, progress))

    status, trackers, uploader = "failed", None, None
    if team.is_main:
        trackers, uploader = Trackers(job.recipe, run), Uploader(job.recipe.hub, run)
        on_main.callback(lambda: uploader.close(wait=status != "failed" and not stops.signalled))

    check_stop = partial(stops.check, team)
    reporter = Reporter(job, layout, LayoutScorer(layout, job.context, check_stop), run, progress, trackers)
    saved_step = progress.step if start.checkpoint else None
    saver = Saver(job, layout, run, record, saved_step, uploader.checkpoint if uploader else lambda _: None)
    stops.trouble = saver.has_failed

    try:
        reason = None
        try:
            train_steps(job, layout, progress, reporter, saver, check_stop)
        except Stopped as stop:
            reason = str(stop)
        finally:
            reporter.close()

        checkpoint = saver.save(progress)
        if not reason:
            team.on_main(lambda: export_checkpoint(checkpoint, run.model))
        ending: Literal["stopped", "finished"] = "stopped" if reason else "finished"
        team.on_main(lambda: set_status(run, record, ending))
        status = ending
    except BaseException as error:
        with suppress(Exception):
            saver.wait()
        if team.is_main:
            with suppress(OSError):
                set_status(run, record, "failed", error=first_line(error))
        raise _explained(error, split.rows) from error.__cause__
    finally:
        if trackers:
            trackers.close(failed=status == "failed")

    team.on_main(lambda: _conclude(job, run, progress.line, reason, uploader))
    return TrainResult(run.path, ending, progress.step, progress.line)


def _explained(error: BaseException, rows: int) -> BaseException:
    if isinstance(error, torch.OutOfMemoryError):
        return TrainingError(
            f"out of memory with micro-batches of {rows}. Lower train.micro_batch_size, set "
            "train.activation_checkpointing=true, or shard with ZeRO or FSDP; the step stays the same."
        )
    if isinstance(error, OSError):
        return TrainingError(f"{error}. Earlier checkpoints are intact, and the same command resumes.")
    return error


def _conclude(
    job: Job, run: RunFolder, line: dict[str, Any], reason: str | None, uploader: Uploader | None
) -> None:
    if reason:
        say(f"Stopped and saved at step {line['step']}: {reason}. Run it again to resume.")
    try:
        plot(run.path)
    except (InputError, OSError) as error:
        warn(f"{run.plot} was not drawn: {first_line(error)}")
    if reason:
        return

    if uploader:
        uploader.final()
    losses = ", ".join(f"{key} {line[key]:.4f}" for key in ("loss", "val_loss") if line.get(key) is not None)
    prompts = job.recipe.samples.prompts
    words = ["samestep", "chat", str(run.path)]
    if job.recipe.data.kind == "text":
        words = ["samestep", "generate", str(run.path), "--prompt", prompts[0].text if prompts else "The"]
    say(f"Finished at step {line['step']}: {losses}.\nModel:  {run.model}\nCurves: {run.plot}")
    say(f"Try:    {shlex.join(words)}")
