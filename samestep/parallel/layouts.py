"""The table of layouts."""

from importlib import import_module

from samestep.model.assembly import Assembly
from samestep.optim.scaling import LossScale
from samestep.parallel.launch import Launch
from samestep.parallel.layout import Layout
from samestep.parallel.split import Split
from samestep.parallel.team import Team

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
    assembly: Assembly, launch: Launch, team: Team, split: Split, scale: LossScale | None = None
) -> Layout:
    """`scale` is where an earlier part of the run left fp16's loss scale."""
    module, name = _CLASSES[launch.name]
    scale = (scale or LossScale()) if launch.precision == "fp16" else None
    return getattr(import_module(f"samestep.parallel.{module}"), name)(assembly, launch, team, split, scale)
