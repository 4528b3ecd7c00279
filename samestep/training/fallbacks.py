"""Replacing a fast path that fails by its plain form, on all processes alike, and saying so."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from samestep.console import counted, say, warn
from samestep.errors import InputError, first_line
from samestep.model.building import FastPath
from samestep.model.device_memory import is_out_of_memory, release_memory
from samestep.parallel.layout import Layout
from samestep.parallel.world import World
from samestep.training.job import Job
from samestep.training.trials import Trial

PLAIN_FORMS: Mapping[FastPath, str] = {
    "fused_optimizer": "torch's unfused AdamW",
    "fused_head": "the head's step uncompiled",
    "flex_attention": "attention under a dense mask",
    "compiled_blocks": "the blocks uncompiled",
    "cuda_graphs": "the compiled blocks without CUDA graphs",
}


def with_sound_paths(job: Job, world: World, rows: int) -> Job:
    """The job, less any fast path that raises or disagrees with its plain form on some process."""
    if compiles := job.fast_paths != ["fused_optimizer"]:
        say("Compiling the fast paths, and checking each against its plain form.")
        torch.compiler.reset()  # what earlier runs of this process compiled would count towards the limit

    for path in PLAIN_FORMS:
        if path not in job.fast_paths:
            continue
        trial = Trial(job, world.device, rows)
        faults = world.each(lambda trial=trial, path=path: _fault(trial, path))  # type: ignore[misc]
        if fault := next(filter(None, faults), None):
            _tell(path, fault)
            job = replace(job, fallbacks={**job.fallbacks, path: fault})
        if path == "cuda_graphs":
            torch.compiler.reset()  # frees the trial's graphs

    if compiles:
        release_memory(world.device)
    return job


def eager_blocks(layout: Layout) -> str | None:
    """The blocks that have not compiled under the layout, and why. All processes call this together."""
    if not layout.world.total(len(layout.eager_blocks))[0]:
        return None
    found = {index: why for mine in layout.world.gather(layout.eager_blocks) for index, why in mine.items()}
    first = min(found)
    fault = f"{counted(len(found), 'block')}, from block {first}, did not compile: {found[first]}"
    _tell("compiled_blocks", fault)
    return fault


def _fault(trial: Trial, path: FastPath) -> str | None:
    if path == "cuda_graphs" and not trial.job.launch.takes_cuda_graphs:
        return f"they need one process or DDP, and this is {trial.job.launch.name}"
    try:
        return trial.fault(path)
    except InputError:
        raise
    except Exception as error:
        if trial.rows == 1 or not is_out_of_memory(error):
            return f"{type(error).__name__}: {first_line(error)}"

    release_memory(trial.device)  # a micro-batch that is too large is no fault of the path
    return _fault(replace(trial, rows=1), path)


def _tell(path: FastPath, fault: str) -> None:
    warn(f"{path}: {fault.rstrip('.')}. Running {PLAIN_FORMS[path]}: the same step, but slower.")
