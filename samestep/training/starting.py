"""From a checked job to a model that is ready to take its next step."""

import time
from typing import Any

from samestep.checkpoint.run_folder import RunFolder
from samestep.console import say, warn
from samestep.errors import InputError, first_line
from samestep.model.device_memory import is_out_of_memory
from samestep.model.soundness import require_sound_attention
from samestep.model.stopping import warn_if_cannot_stop
from samestep.parallel.layout import Layout
from samestep.parallel.layouts import build_layout
from samestep.parallel.micro_batching import MicroBatching, micro_batching
from samestep.parallel.scoring import LayoutScorer
from samestep.parallel.world import World
from samestep.training.job import Job
from samestep.training.memory import GIB, capacity_of, estimate, fitting_batching
from samestep.training.resuming import Start, load, warn_of_unread
from samestep.training.summary import aligned, summarise

SHARED_FOLDER_SECONDS = 90  # a network file system may take a minute to show a new file
_SAME_EVERYWHERE = {
    "seed",
    "train",
    "optim",
    "schedule",
    "tuning",
    "parallel",
    "eval",
    "samples",
    "checkpoint",
}


def agreed_batching(job: Job, world: World, before: dict[str, Any]) -> MicroBatching:
    """An `auto` size is chosen anew only if the hardware is not what the checkpoint's state `before` had."""
    launch, capacity = job.launch, min(world.gather(capacity_of(world.device)))
    batching = fitting_batching(job, capacity)

    hardware = [before.get(key) for key in ("layout", "processes", "device", "precision")]
    if (
        hardware == [launch.name, launch.processes, launch.device_type, launch.precision]
        and before["recipe"]["train"]["micro_batch_size"] == job.recipe.train.micro_batch_size == "auto"
    ):
        earlier = micro_batching(job.recipe, launch, before["micro_batch_size"])
        batching = earlier if estimate(job, earlier).total <= capacity else batching

    if (needed := estimate(job, batching).total) > capacity:
        warn(
            f"this needs about {needed / GIB:.1f} GiB on each device, which has {capacity / GIB:.1f}. "
            "`samestep plan` shows what takes it."
        )
    return batching


def ready_layout(job: Job, world: World, batching: MicroBatching, start: Start) -> Layout:
    builder = job.builder(world.device, resuming=start.checkpoint is not None)
    layout = build_layout(builder, job.launch, world, batching, start.loss_scale)
    if start.checkpoint:
        load(start.checkpoint, layout, start.progress().updates)
        warn_of_unread(start.checkpoint, job.spec.trained_shapes)

    scorer = LayoutScorer(layout, job.context)
    try:
        require_sound_attention(scorer, job.spec.meta_model, packed=job.corpus.packed)
    except (RuntimeError, IndexError, TypeError, AttributeError, AssertionError) as error:
        if world.size > 1 or is_out_of_memory(error):
            raise
        kind = job.spec.config.model_type
        raise InputError(
            f"model.config: this {kind} fails on its first tokens: {first_line(error)}"
        ) from None
    return layout


def announce(job: Job, layout: Layout) -> None:
    more = [("stages", layout.description)] if layout.description else []
    say(aligned([("run", job.recipe.run_dir), *summarise(job, layout.batching), *more]))
    if job.recipe.schedule.warmup_steps >= job.steps:
        warn(f"schedule.warmup_steps is {job.recipe.schedule.warmup_steps}, so the run ends in its warm-up.")
    if job.recipe.data.kind == "chat":
        warn_if_cannot_stop(job.spec, job.corpus.tokenizer, job.corpus.stop_ids)


def require_same_everywhere(job: Job, identity: dict[str, Any], world: World) -> None:
    """Machines that read different files would train without a word of it."""
    base, recipe = identity["base_model"], job.recipe
    mine = {
        "tokenizer": identity["tokenizer"],
        "data.train": identity["data"],
        "model.pretrained": base and base["fingerprint"],
        "model.config": identity["model_config"],
        "model.init": recipe.model.init.model_dump(),
        "data.shuffle": recipe.data.shuffle,
        **recipe.model_dump(include=_SAME_EVERYWHERE),
    }
    main, *others = world.gather(mine)
    for rank, theirs in enumerate(others, start=1):
        if key := next((key for key in main if main[key] != theirs[key]), None):
            raise InputError(
                f"{key}: differs between process 0 and process {rank}. Give all machines the same."
            )


def require_shared(run: RunFolder, run_id: str) -> None:
    deadline = time.monotonic() + SHARED_FOLDER_SECONDS
    while not (run.record_file.exists() and run.record()["run_id"] == run_id):
        if time.monotonic() > deadline:
            raise InputError(
                f"run_dir: {run.path} is not the same folder on every machine. Use shared storage."
            )
        time.sleep(0.5)
