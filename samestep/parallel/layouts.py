"""The table of layouts."""

from importlib import import_module

from samestep.model.building import ModelBuilder
from samestep.optim.scaling import LossScale
from samestep.parallel.allocator import keep_freed_memory, return_freed_memory
from samestep.parallel.launch import Launch
from samestep.parallel.layout import Layout
from samestep.parallel.micro_batching import MicroBatching
from samestep.parallel.world import World

# Each is imported only when used.
_CLASSES = {
    "single": ("replicated", "Replicated"),
    "ddp": ("replicated", "Replicated"),
    "zero1": ("zero", "Zero"),
    "zero2": ("zero", "Zero"),
    "zero3": ("zero", "Zero"),
    "fsdp": ("fsdp", "Fsdp"),
    "pipeline": ("pipeline", "Pipeline"),
}


def build_layout(
    builder: ModelBuilder,
    launch: Launch,
    world: World,
    batching: MicroBatching,
    scale: LossScale | None = None,
) -> Layout:
    """`scale` is where an earlier part of the run left fp16's loss scale."""
    module, name = _CLASSES[launch.name]
    scale = (scale or LossScale()) if launch.precision == "fp16" else None
    kind = getattr(import_module(f"samestep.parallel.{module}"), name)

    if on_cpu := world.device.type == "cpu":
        return_freed_memory()
    layout = kind(builder, launch, world, batching, scale)
    if on_cpu and not launch.gathers_weights:
        keep_freed_memory()
    return layout
