"""`train`: check a job, take its folder, and decide whether it starts, resumes or is already finished."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from samestep.checkpoint.run_folder import RunFolder
from samestep.config import Overrides, RecipeLike, load_recipe
from samestep.console import is_main_process, say
from samestep.errors import InputError
from samestep.files import require_writable, user_path
from samestep.parallel.launch import read_launch
from samestep.parallel.world import World, joined
from samestep.publishing.hub import check_access
from samestep.training.failures import explaining
from samestep.training.fallbacks import with_sound_paths
from samestep.training.identity import changes_since, identity_of
from samestep.training.job import Job, open_job, require_compiler
from samestep.training.length import warn_if_rounded_up
from samestep.training.record import earlier_record, holding, new_record
from samestep.training.resuming import Start, find_start
from samestep.training.starting import agreed_batching, announce, ready_layout, require_same_everywhere
from samestep.training.stint import run_stint
from samestep.training.stops import Stops
from samestep.training.trackers import check_trackers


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
    launch, run = read_launch(chosen), RunFolder(user_path(chosen.run_dir, "run_dir"))
    require_writable(run.path, "run_dir")
    if is_main_process():
        check_trackers(chosen)
        check_access(chosen.hub, dry_run=True)

    job = open_job(chosen, launch)
    warn_if_rounded_up(chosen, job.steps, job.epochs)
    job.spec.open_weights()
    require_compiler(job)
    identity, minutes = identity_of(job), chosen.train.stop_after_minutes

    with explaining(), joined(launch) as world, ExitStack() as at_the_end:
        with Stops(launch.launcher, minutes and began + 60 * minutes) as stops:
            world.on_main(lambda: at_the_end.enter_context(holding(run)))
            status = _train_in(run, job, identity, world, stops, at_the_end)
        line = world.on_main(run.last_metrics)
        world.on_main(at_the_end.close)  # waits for uploads, which Ctrl-C can now cut short
    return TrainResult(run.path, status, line.get("step", job.steps), line)


def _train_in(
    run: RunFolder, job: Job, identity: dict[str, Any], world: World, stops: Stops, at_the_end: ExitStack
) -> Literal["finished", "stopped"]:
    require_same_everywhere(job, identity, world)
    before = world.on_main(lambda: earlier_record(run))
    has_model = world.on_main(run.model.is_dir)
    if before and has_model and _is_finished(before, job, identity):
        return "finished"

    start = find_start(run, world)
    if start.checkpoint:
        _require_resumable(start, job, identity)
    elif has_model:
        raise InputError(f"run_dir: {run.path} has no checkpoint left to go on from. Choose a new run_dir.")
    elif before:
        say(f"{run.path} has no checkpoint, so the run starts from step 0.")
    world.on_main(lambda: check_access(job.recipe.hub))

    batching = agreed_batching(job, world, start.state)
    job = with_sound_paths(job, world, batching.rows)
    layout = ready_layout(job, world, batching, start)
    announce(job, layout)
    run_id = (start.state or before or {}).get("run_id")
    record = world.on_main(lambda: new_record(job, layout.batching, identity, run_id))
    return run_stint(job, layout, run, record, start, stops, at_the_end)


def _is_finished(record: dict[str, Any], job: Job, identity: dict[str, Any]) -> bool:
    notices = changes_since(record, job, identity)
    if record["status"] != "finished" or job.steps != record["steps"]:
        return False
    unused = f" Nothing is trained with the changes ({'; '.join(notices)})." if notices else ""
    say(
        f"{job.recipe.run_dir} is already finished, at step {job.steps}. A greater length reopens it.{unused}"
    )
    return True


def _require_resumable(start: Start, job: Job, identity: dict[str, Any]) -> None:
    notices, step = changes_since(start.state, job, identity), start.progress().step
    if job.steps < step:
        raise InputError(
            f"train.steps: {job.steps} is fewer than the {step} that {job.recipe.run_dir} has taken."
        )
    say("\n".join([f"Resuming from step {step}.", *(f"notice: {notice}" for notice in notices)]))
