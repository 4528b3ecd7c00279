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
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from samestep.model.head import CHUNK_LOGITS
from samestep.model.spec import ModelSpec
from samestep.parallel.accelerate_internals import fresh_accelerator
from samestep.parallel.world import World
from samestep.planning.verify import Probe
from tests.parallel.tracking import Tracker

CPU = torch.device("cpu")


def track_steps(job, batching, rank=0, steps=1):
    """A tracker with the peak of memory since the start, and the last step's arithmetic and messages."""
    tracker = Tracker()
    with (
        fake_world(job.launch, rank) as world,
        fake_weights(tracker),
        patch.dict(CHUNK_LOGITS, cpu=CHUNK_LOGITS["cuda"]),
        # The hosts' own sums, as of the processes that ran out of memory. A fake number would read as 1.
        patch.object(World, "total", lambda _, *numbers: list(numbers)),
    ):
        with tracker:
            probe = Tracked(job, world, batching, steps)
        probe.tracker, probe.stops.check = tracker, lambda _: None
        # As the checks before a run's first step would find.
        probe.model.language_model.transform = job.spec.behaviour.transform
        with torch.compiler.set_stance(force_backend=tracker.compiler()):
            probe.fit()
    assert probe.optimizer.updates == steps
    assert not probe.model.eager_blocks, probe.model.eager_blocks
    return tracker


class Tracked(Probe):
    """The tracker sees each step, but not the reading of its rows."""

    @contextmanager
    def _running(self):
        with closing(self.stream), ExitStack() as self.tracking:
            yield self.parallel.world

    def _begin_step(self, step):
        rows = super()._begin_step(step)
        self.tracker.begin_step()
        self.tracking.enter_context(self.tracker)
        return rows

    def _end_step(self, rows, outcome):
        self.tracking.close()
        self.progress.step += 1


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
        with (
            patch.dict(os.environ, {key: str(value) for key, value in place.items()}),
            fresh_accelerator("cpu", 2) as accelerator,  # with two processes, a CPU's DDP is set as a GPU's
        ):
            accelerator.device_placement = False  # to fake tensors, its cpu:0 is another device than cpu
            yield World(CPU, accelerator, dist.group.WORLD)
    finally:
        torch.compiler.reset()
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
