"""The training loop. Pretraining, instruction tuning and fine-tuning all run this, under every layout."""

import time
from collections.abc import Callable

import torch

from samestep.console import counted, warn
from samestep.model.device_memory import release_memory
from samestep.model.seeds import seed_for
from samestep.optim.schedule import rate_factors
from samestep.parallel.layout import Layout, Outcome, StepTooLarge
from samestep.parallel.micro_batching import micro_batching
from samestep.training.batches import Batches, StepBatches
from samestep.training.fallbacks import eager_blocks
from samestep.training.job import Job
from samestep.training.progress import Progress
from samestep.training.reporting import Reporter
from samestep.training.saving import Saver
from samestep.training.stops import Stopped


def train_steps(
    job: Job,
    layout: Layout,
    progress: Progress,
    reporter: Reporter,
    saver: Saver,
    check_stop: Callable[[], None],
    amend_record: Callable[..., None],
) -> None:
    """Train to the run's end, or raise `Stopped`. Either way, the state is that after `progress.step`."""
    rate_factor = rate_factors(job.recipe.schedule, job.steps)
    stop_at, compiled = job.recipe.train.stop_at_step, job.compiled

    with Batches(job, layout, progress.step) as batches:
        while True:
            if not progress.reported:  # step 0 has a line too
                reporter.report()
                saver.save_if_due(progress)
            if progress.step == job.steps:
                return
            if stop_at is not None and progress.step >= stop_at:
                raise Stopped("train.stop_at_step")

            began, factor = time.perf_counter(), rate_factor(progress.step)
            rows, outcome = take_fitting_step(job, layout, batches, progress.step, factor, check_stop)
            reporter.count(rows, outcome, factor, time.perf_counter() - began)

            amend_record(micro_batch_size=layout.batching.rows)
            if compiled and (fault := eager_blocks(layout)):
                compiled = False
                amend_record(compiled=False, fallbacks={**job.fallbacks, "compiled_blocks": fault})


def take_fitting_step(
    job: Job, layout: Layout, batches: Batches, step: int, rate_factor: float, check_stop: Callable[[], None]
) -> tuple[StepBatches, Outcome]:
    """With an `auto` size, a step that runs out of memory is taken again in micro-batches half as large."""
    while True:
        seed_dropout(job.recipe.seed, step, layout)
        rows, size = batches.take(), layout.batching.rows
        try:
            return rows, take_step(layout, rows, rate_factor, check_stop)
        except StepTooLarge:
            if size == 1 or job.recipe.train.micro_batch_size != "auto":
                raise

        layout.rebatch(micro_batching(job.recipe, job.launch, (size + 1) // 2))
        batches.seek(step)
        warn(
            f"step {step + 1} ran out of memory with {counted(size, 'row')} at a time. It is taken again, "
            f"and the run goes on, with {layout.batching.rows}."
        )
        if "cuda_graphs" in job.fast_paths:
            torch.compiler.reset()  # the graphs of the old size keep their memory
        release_memory(layout.world.device)


def take_step(
    layout: Layout, rows: StepBatches, rate_factor: float, check_stop: Callable[[], None]
) -> Outcome:
    """The loss is a sum, divided once: by the trained tokens of the whole step, over all processes."""
    for micro_batches in rows.rounds:
        check_stop()  # the weights are untouched so far, so a long step can be dropped and taken again
        layout.backward(micro_batches, 1 / max(rows.trained, 1))
    return layout.update(rate_factor)


def seed_dropout(seed: int, step: int, layout: Layout) -> None:
    """Afresh at each step, so that a checkpoint needs no generator's state."""
    chosen, device = seed_for(seed, "dropout", step, layout.world.rank), layout.world.device
    torch.default_generator.manual_seed(chosen)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(chosen)
