"""Compiling a model's blocks and its head's step, so that no fall back to eager goes unnoticed."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from samestep.config.training import Train
from samestep.errors import first_line
from samestep.model.device_memory import is_out_of_memory
from samestep.model.head import Step, eager_step
from samestep.model.torch_internals import (
    compile_options,
    dynamo_errors,
    dynamo_settings,
    mark_length_dynamic,
)

_CUDA_GRAPHS = "triton.cudagraphs"


def asks_for_cuda_graphs(settings: Train) -> bool:
    return bool(compile_options(settings.compile_mode).get(_CUDA_GRAPHS))


def compile_blocks(blocks: nn.ModuleList, settings: Train, *, cuda_graphs: bool) -> dict[int, str]:
    """Each block compiles whole or runs eagerly. The result fills with those that do the latter, and why."""
    # The blocks are alike, so one is compiled and the rest reuse it.
    options = _options(settings, cuda_graphs=cuda_graphs)
    compiled = torch.compile(_forward, fullgraph=True, dynamic=False, options=options)

    eager: dict[int, str] = {}
    for index, block in enumerate(blocks):
        block.forward = _guarded(block, compiled, index, eager)  # a layout's hooks stay outside the graph
    return eager


def compile_head_step(settings: Train) -> Step:
    """One kernel serves chunks of any length. A CUDA graph would copy the logits."""
    compiled = torch.compile(eager_step, dynamic=False, options=_options(settings, cuda_graphs=False))

    def step(outputs: Tensor, targets: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
        for tensor in (outputs, targets):
            mark_length_dynamic(tensor)
        with dynamo_settings():
            return compiled(outputs, targets, *settings)

    return step


def _options(settings: Train, *, cuda_graphs: bool) -> dict[str, Any]:
    options = compile_options(settings.compile_mode) | {_CUDA_GRAPHS: cuda_graphs}
    return options | ({"coordinate_descent_tuning": True} if settings.coordinate_descent_tuning else {})


def _forward(block: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    # Looked up at each call: FSDP changes the class, and only the new one's `forward` recomputes.
    return type(block).forward(block, *args, **kwargs), torch.compiler.is_compiling()


def _guarded(
    block: nn.Module, compiled: Callable[..., tuple[Any, bool]], index: int, eager: dict[int, str]
) -> Callable[..., Any]:
    too_many_graphs, uncompilable = dynamo_errors()

    def forward(*args: Any, **kwargs: Any) -> Any:
        # Evaluation has many shapes, and compiling for each would cost more than it saves.
        if torch.is_grad_enabled() and index not in eager:
            try:
                with dynamo_settings():
                    output, was_compiled = compiled(block, *args, **kwargs)
            except too_many_graphs:
                eager[index] = "the blocks differ too much to share their compiled code"
            except uncompilable as error:  # raised before any of the block has run
                if is_out_of_memory(error):
                    raise
                eager[index] = _reason(error)
            else:
                if not was_compiled:
                    eager[index] = "torch.compile is switched off, or told to suppress its errors"
                return output
        return _forward(block, *args, **kwargs)[0]

    return forward


def _reason(error: Exception) -> str:
    """The compiler's explanation, and the innermost place in the model's or a library's code."""
    explained = re.search("Explanation: (.+)", str(error))
    headline = (
        explained[1].rstrip(". ") if explained else first_line(getattr(error, "inner_exception", error))
    )
    if stack := getattr(error, "real_stack", None):
        package_path = stack[-1].filename.rpartition("site-packages/")[2]
        return f"{headline}, at {package_path}:{stack[-1].lineno}"
    return headline
