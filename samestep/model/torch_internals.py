"""All that samestep uses of torch's private names. tests/test_internals.py fails when one moves."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

foreach_lerp_, foreach_mul_ = torch._foreach_lerp_, torch._foreach_mul_
foreach_norm, foreach_zero_ = torch._foreach_norm, torch._foreach_zero_


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


@contextmanager
def shadowing(module: nn.Module, **values: Any) -> Iterator[None]:
    """The module's own code finds these under those names. Its parameters stay registered, for the layout."""
    own = vars(module)  # which Python reads before `nn.Module` looks among the parameters
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)


def drop_child(modules: nn.ModuleList, index: int) -> None:
    """Unlike `del modules[index]`, this keeps the others' names."""
    del modules._modules[str(index)]


def abort_process_groups() -> None:
    torch.distributed.distributed_c10d._abort_process_group()


def extension_folder(name: str) -> Path:
    from torch.utils.cpp_extension import _get_build_directory

    return Path(_get_build_directory(name, verbose=False))


def has_compiler(device_type: str) -> bool:
    if device_type == "cuda":
        from torch.utils._triton import has_triton

        return has_triton()

    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        return bool(get_cpp_compiler())
    except RuntimeError:
        return False


def compile_options(mode: str) -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options(mode))


def dynamo_settings() -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(
        # Cutting a graph at DDP's buckets overlaps nothing more when each block is a graph already.
        optimize_ddp=False,
        # Transformers sets and resets a variable around a Llama's attention, which a recomputation need not.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    )


def mark_length_dynamic(tensor: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def dynamo_errors() -> tuple[type[Exception], type[Exception]]:
    """For too many recompilations, and for code that cannot be compiled."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    return FailOnRecompileLimitHit, TorchDynamoException
