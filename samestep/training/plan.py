"""A dry run: every check that needs no weights, and what the run would take."""

import math
from dataclasses import dataclass

import torch

from samestep.config import Overrides, RecipeLike, load_recipe
from samestep.files import require_writable, user_path
from samestep.model.anatomy import count_parameters, count_trained
from samestep.optim.groups import count_moments
from samestep.parallel.imagined import imagined_launch
from samestep.publishing.hub import check_access
from samestep.training.job import Job, open_job
from samestep.training.memory import GIB, capacity_of, estimate, fitting_split
from samestep.training.summary import aligned, summarise
from samestep.training.trackers import check_trackers

ASSUMED_GPU_GIB = 80


@dataclass(frozen=True)
class Plan:
    """What a run would take. Sizes are in bytes, and `str` gives the table that `samestep plan` prints."""

    steps: int
    epochs: float
    parameters: int
    trained_parameters: int
    layout: str
    processes: int
    micro_batch_size: int
    memory: dict[str, int]  # the fullest device's weights, gradients, optimizer, activations, runtime, total
    device_memory: int
    disk: dict[str, int]  # checkpoint, model, and the total at the run's peak
    summary: list[tuple[str, str]]

    @property
    def fits(self) -> bool:
        return self.memory["total"] <= self.device_memory

    def __str__(self) -> str:
        verdict = (
            "fits" if self.fits else "does not fit: shard the model, or set train.activation_checkpointing"
        )
        memory = f"{_sizes(self.memory)}\nof {_size(self.device_memory)} on each device, so it {verdict}"
        return aligned([*self.summary, ("memory", memory), ("disk", _sizes(self.disk))])


def plan(
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    *,
    layout: str | None = None,
    gpus: int | None = None,
    gpu_memory: float | None = None,
) -> Plan:
    """Check a recipe, its data and its tokenizer, and estimate the run. No weights are built or downloaded.

    `layout` is a name such as `zero3`, a bundled layout or a launch config; `gpus` is their number, 0 for a
    CPU; `gpu_memory` is one's size in GiB. By default these are this machine's, and 80 GiB if it has no GPU.
    """
    chosen = load_recipe(recipe, overrides)
    launch = imagined_launch(chosen, layout, gpus)
    require_writable(user_path(chosen.run_dir), "run_dir")
    check_trackers(chosen)
    check_access(chosen.hub, dry_run=True)
    job = open_job(chosen, launch)

    if gpu_memory or (launch.device_type == "cuda" and not torch.cuda.is_available()):
        capacity = round((gpu_memory or ASSUMED_GPU_GIB) * GIB)
    else:
        sharers = launch.processes if launch.device_type == "cpu" else 1
        capacity = capacity_of(torch.device(launch.device_type)) // sharers

    split = fitting_split(job, capacity)
    memory = estimate(job, split)
    return Plan(
        steps=job.steps,
        epochs=job.epochs,
        parameters=count_parameters(job.blueprint.outline),
        trained_parameters=count_trained(job.blueprint.outline),
        layout=launch.name,
        processes=launch.processes,
        micro_batch_size=split.rows,
        memory=vars(memory) | {"total": memory.total},
        device_memory=capacity,
        disk=_disk(job),
        summary=summarise(job, split),
    )


def _disk(job: Job) -> dict[str, int]:
    outline, settings = job.blueprint.outline, job.recipe.checkpoint
    checkpoint = 4 * (count_trained(outline) + count_moments(outline, job.recipe.optim))
    model = 4 * count_parameters(outline)

    written = math.ceil(job.steps / (settings.every or job.steps)) + settings.every_epoch * int(job.epochs)
    if settings.keep:  # the oldest goes only once the new one is whole
        written = settings.keep + 1 if settings.every_minutes else min(written, settings.keep + 1)
    return {
        "checkpoint": checkpoint,
        "model": model,
        "total": (written + settings.keep_best) * checkpoint + model,
    }


def _sizes(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} {_size(size)}" for name, size in sizes.items())


def _size(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.0f} MiB"
