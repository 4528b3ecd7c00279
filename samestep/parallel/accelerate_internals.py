"""Accelerate's state is one for the whole process, and only private names reset it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState


@contextmanager
def fresh_accelerator(device_type: str, processes: int) -> Iterator[Accelerator]:
    """The state is set while this is entered. An accelerator from an earlier time then works again too."""
    # DDP regroups its buckets after the first step, which changes how three or more gradients are summed,
    # and so the last bit of the first step after a resume. Looking for unused parameters stops that.
    keep_buckets = device_type == "cpu" and processes > 2
    ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True, find_unused_parameters=keep_buckets)

    # The launcher's wishes have been read by now. Precision, sharding and compilation are samestep's work,
    # and Accelerate must not do it a second time.
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("ACCELERATE_")}
    try:
        _reset()
        accelerator = Accelerator(cpu=device_type == "cpu", mixed_precision="no", kwargs_handlers=[ddp])
    finally:
        os.environ.update(hidden)
    try:
        yield accelerator
    finally:
        _reset()


def _reset() -> None:
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
