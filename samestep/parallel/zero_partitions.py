"""Where ZeRO keeps each parameter. This is the only file that reads DeepSpeed's private attributes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.optim.muon import Span


@dataclass(frozen=True)
class Partition:
    """This process's flat fp32 share of some parameters: one of the tensors that the optimizer steps."""

    master: Tensor
    group: int  # the optimizer's parameter group
    spans: list[Span]  # of the same parameters on every process, some of them empty here


def partitions_of(
    engine: Any, parameters: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> list[Partition]:
    zero = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        partitions = [
            Partition(master, zero.sub_group_to_group_id[index], [])
            for index, master in enumerate(zero.fp32_partitioned_groups_flat)
        ]
        for name, parameter in parameters.items():
            index, offset, size = zero.grad_position[zero.get_param_id(parameter)]
            whole = math.prod(shapes[name])
            start = min(dist.get_rank() * size, whole)  # the last shares are padded
            partitions[index].spans.append(Span(name, start, offset, min(size, whole - start)))
        return partitions

    # Stage 1 in bf16 has an optimizer class of its own.
    in_bf16 = hasattr(zero, "fp32_groups_flat_partition")
    masters = zero.fp32_groups_flat_partition if in_bf16 else zero.single_partition_of_fp32_groups
    groups = zero.bf16_groups if in_bf16 else zero.bit16_groups
    group_of = {id(parameter): index for index, group in enumerate(groups) for parameter in group}

    partitions = [Partition(master, index, []) for index, master in enumerate(masters)]
    for name, parameter in parameters.items():
        span = Span(name, 0, 0, 0)
        if mapping := parameter._hp_mapping:
            in_weight, in_master = mapping.lp_fragment_address, mapping.hp_fragment_address
            span = Span(name, in_weight.start, in_master.start, in_master.numel)
        partitions[group_of[id(parameter)]].spans.append(span)
    return partitions


@torch.no_grad()
def publish_masters(engine: Any) -> None:
    """Make the weights that compute from the masters, as the end of a step does."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() < 3:
        zero.update_lp_params()
        return

    zero._partition_all_parameters()
    for index in range(len(zero.fp32_partitioned_groups_flat)):
        zero._reassign_or_swap_out_partitioned_parameters(index)
    if zero.persistent_parameters:
        zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
