"""Where ZeRO keeps each parameter and gradient. No other file reads DeepSpeed's private names."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def master_of(engine: Any, parameter: Any, shape: tuple[int, ...]) -> tuple[int, Tensor]:
    """Where this process's stretch of a parameter starts, and a view of its master weights."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        index, offset, size = zero.grad_position[zero.get_param_id(parameter)]
        start = min(dist.get_rank() * size, whole := math.prod(shape))  # the last shares are padded
        return start, zero.fp32_partitioned_groups_flat[index].narrow(0, offset, min(size, whole - start))

    if mapping := parameter._hp_mapping:
        return mapping.lp_fragment_address.start, mapping.hp_fragment
    return 0, _flat_master(zero)[:0]


def reduced_gradient(engine: Any, parameter: Any) -> Tensor:
    """Of a stretch that is not empty, flat and perhaps padded, between the last backward pass and `step`."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        return zero._get_fp32_grad_state_partition(parameter, release_swap_buffers=False)[0].view(-1)

    mapping = parameter._hp_mapping
    if hasattr(zero, "fp32_groups_gradient_flat_partition"):  # stage 1 in bf16 has a class of its own
        return zero.fp32_groups_gradient_flat_partition[0][mapping.hp_fragment_address.start :]
    if zero.cpu_offload:
        zero._wait_for_offload_copies()
        return _flat_master(zero).grad[mapping.hp_fragment_address.start :]
    return mapping.get_lp_grad_fragment(parameter._index_in_param_group).reshape(-1)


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


def shared_memory_op(deepspeed: Any) -> Any:
    """The builder of the op through which processes on a CPU reduce, if there is one."""
    builder = deepspeed.get_accelerator().create_op_builder("ShareMemCommBuilder")
    return builder if builder and deepspeed.ops.__compatible_ops__.get(builder.NAME) else None


def _flat_master(zero: Any) -> Any:
    return zero.optimizer.param_groups[0]["params"][0]
