"""One rank of a job for GPUs, taking its steps on fake tensors and the fake backend.

The job is the GPUs' own: its layout, precision, micro-batch, fast paths and the size of the head's chunks.
What differs is:

- The tensors claim to be on a CPU, since autograd takes no fake CUDA tensor in a CPU build of torch. So
  autocast has the CPU's rules, the optimizer is torch's fused AdamW, and attention is the CPU's flash kernel,
  which like CUDA's keeps its output and a logsumexp, and no scores.
- Compiled code goes through Dynamo, AOTAutograd and the min-cut partitioner, but `Tracker.compiler` stands
  in for Inductor's fusion.
- Memory is the bytes of live tensors, without a kernel's workspace, NCCL's buffers or the allocator's slack.
- Weights are neither drawn nor read.
"""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from torch.testing._internal.distributed.fake_pg import FakeStore

from samestep.model.head import CHUNK_LOGITS
from samestep.model.spec import ModelSpec
from samestep.parallel.layouts import build_layout
from samestep.parallel.world import World, _accelerator
from samestep.training.batches import Batches
from samestep.training.loop import take_step
from tests.parallel.tracking import Tracker

CPU = torch.device("cpu")


def track_steps(job, batching, rank=0, steps=1):
    """A tracker with the peak of memory since the start, and the last step's arithmetic and messages."""
    tracker = Tracker()
    with (
        fake_world(job.launch, rank) as world,
        fake_weights(tracker),
        patch.dict(CHUNK_LOGITS, cpu=CHUNK_LOGITS["cuda"]),
    ):
        builder = job.builder(CPU)
        builder.language_model.plain_head = True  # as the checks before a run's first step would find
        with tracker:
            layout = build_layout(builder, job.launch, world, batching)

        with Batches(job, layout, 0) as batches, torch.compiler.set_stance(force_backend=tracker.compiler()):
            for _ in range(steps):
                rows = batches.take()
                tracker.begin_step()
                with tracker:
                    assert take_step(layout, rows, 1.0, lambda: None).applied
    assert not builder.eager_blocks, builder.eager_blocks
    return tracker


@contextmanager
def fake_world(launch, rank):
    place = {
        "RANK": rank,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": launch.processes,
        "LOCAL_WORLD_SIZE": launch.processes,
    }
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=launch.processes)
    try:
        with patch.dict(os.environ, {key: str(value) for key, value in place.items()}):
            # With two processes, a CPU's DDP has the settings of a GPU's.
            accelerator = _accelerator(replace(launch, device_type="cpu", processes=2))
        accelerator.device_placement = False  # to fake tensors, its cpu:0 is another device than cpu
        yield World(CPU, accelerator, dist.group.WORLD)
    finally:
        torch.compiler.reset()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        dist.destroy_process_group()


@contextmanager
def fake_weights(tracker):
    resize = torch.UntypedStorage.resize_

    def initial(spec, name):
        return torch.empty(spec.meta_model.get_parameter(name).shape)

    def swap_tensors(one, other):  # torch's own refuses a tensor with a weak reference, as all fake ones have
        one.__class__, other.__class__ = other.__class__, one.__class__
        one.__dict__, other.__dict__ = other.__dict__, one.__dict__
        torch._C._swap_tensor_impl(one, other)

    def tracked_resize(storage, size):  # how FSDP frees gathered weights, past the dispatcher
        resize(storage, size)
        tracker.hold(storage)

    with (
        patch.object(ModelSpec, "initial", initial),
        patch.object(torch.utils, "swap_tensors", swap_tensors),
        patch.object(torch.UntypedStorage, "resize_", tracked_resize),
    ):
        yield
