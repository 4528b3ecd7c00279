"""One stint of a run: from a model that is ready, to a stop or the end, with the run folder kept true."""

import shlex
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, Literal

from samestep.checkpoint.export import export_checkpoint
from samestep.checkpoint.run_folder import RunFolder
from samestep.config import load_recipe
from samestep.console import say, warn
from samestep.errors import InputError, first_line
from samestep.parallel.allocator import return_freed_memory
from samestep.parallel.layout import Layout
from samestep.parallel.scoring import LayoutScorer
from samestep.publishing.hub import Uploader
from samestep.publishing.plot import plot
from samestep.training.failures import explaining
from samestep.training.job import Job
from samestep.training.loop import train_steps
from samestep.training.record import set_status
from samestep.training.reporting import Reporter
from samestep.training.resuming import Start, rewind
from samestep.training.saving import Saver
from samestep.training.starting import require_shared
from samestep.training.stops import Stopped, Stops
from samestep.training.trackers import Trackers


def run_stint(
    job: Job,
    layout: Layout,
    run: RunFolder,
    record: dict[str, Any],
    start: Start,
    stops: Stops,
    at_the_end: ExitStack,
) -> Literal["finished", "stopped"]:
    """All processes call this. What must wait for uploads goes on `at_the_end`."""
    world, progress = layout.world, start.progress()
    if progress.step == job.steps != start.state["steps"]:
        progress.reported = False  # the run was shortened to here, so this step owes the last evaluation
    if progress.best_step is not None and not _validates_alike(start.state, record):
        say(f"notice: with other validation rows, step {progress.best_step} no longer counts as the best.")
        progress.best_val_loss = progress.best_step = None

    world.on_main(lambda: set_status(run, record, "running"))
    world.each(lambda: require_shared(run, record["run_id"]))
    world.on_main(lambda: rewind(run, start, progress))

    trackers = Trackers(job.recipe, run) if world.is_main else None
    uploader = Uploader(job.recipe.hub, run) if world.is_main else None
    check_stop = partial(stops.check, world)
    reporter = Reporter(job, layout, LayoutScorer(layout, job.context, check_stop), run, progress, trackers)
    saver = Saver(job, layout, run, record, progress.step if start.checkpoint else None, uploader)
    stops.trouble = saver.has_failed

    def amend_record(**facts: Any) -> None:
        if any(record[key] != value for key, value in facts.items()):
            record.update(facts)
            world.on_main(lambda: set_status(run, record, "running"))

    failed, reason = True, None
    if uploader:
        at_the_end.callback(lambda: uploader.close(wait=not failed and not stops.signalled))
    try:
        try:
            with closing(reporter), explaining(layout):
                train_steps(job, layout, progress, reporter, saver, check_stop, amend_record)
        except Stopped as stop:
            reason = str(stop)

        return_freed_memory()
        checkpoint = saver.save(progress)
        if reason:
            world.on_main(lambda: set_status(run, record, "stopped", stopped_by=reason))
        else:
            world.on_main(lambda: export_checkpoint(checkpoint, run.model))
            world.on_main(lambda: set_status(run, record, "finished"))
        failed = False
    except BaseException as error:
        with suppress(Exception):
            saver.wait()
        if world.is_main:
            with suppress(OSError):
                set_status(run, record, "failed", error=first_line(error))
        raise
    finally:
        if trackers:
            trackers.close(failed=failed)

    if uploader:
        _conclude(job, run, progress.line, reason, uploader)
    return "stopped" if reason else "finished"


def _validates_alike(before: dict[str, Any], now: dict[str, Any]) -> bool:
    if "validation_fingerprint" in before:
        return before["validation_fingerprint"] == now["validation_fingerprint"]
    old, new = (load_recipe(record["recipe"]) for record in (before, now))  # 0.1.0 stored none
    return (old.eval.tokens, old.data.val) == (new.eval.tokens, new.data.val)


def _conclude(job: Job, run: RunFolder, line: dict[str, Any], reason: str | None, uploader: Uploader) -> None:
    if reason:
        again = "Raise or clear that key" if reason == "train.stop_at_step" else "Run the same command"
        say(f"Stopped by {reason} and saved, at step {line['step']}. {again} to resume.")
    try:
        plot(run.path)
    except (InputError, OSError) as error:
        warn(f"{run.plot} was not drawn: {first_line(error)}")
    if reason:
        return

    uploader.final()
    prompts = job.recipe.samples.prompts
    words = ["samestep", "chat", str(run.path)]
    if job.recipe.data.kind == "text":
        words = ["samestep", "generate", str(run.path), "--prompt", prompts[0].text if prompts else "The"]
    losses = ", ".join(f"{key} {line[key]:.4f}" for key in ("loss", "val_loss") if line.get(key) is not None)
    say(f"Finished at step {line['step']}: {losses}.\nModel:  {run.model}\nCurves: {run.plot}")
    say(f"Try:    {shlex.join(words)}")
