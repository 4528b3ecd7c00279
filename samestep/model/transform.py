"""What a model does to its head's output: a scale, a soft cap or a cut, found by following its operators.

Values could not show it, since a cap leaves the small logits of a fresh model as they are.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from samestep.model.anatomy import has_z_loss
from samestep.model.token_rows import TokenHead
from samestep.model.torch_internals import TorchDispatchMode


@dataclass(frozen=True)
class Transform:
    """The logits are `cap * tanh(scale * x / cap)` of the head's output `x`, or with no cap `scale * x`."""

    scale: float = 1.0
    cap: float | None = None
    vocabulary: int | None = None  # how many of the head's rows count, if the model drops the last ones

    def __call__(self, outputs: Tensor) -> Tensor:
        """In fp32, and uncut. Not for autograd: the derivative is `slope`."""
        if self.cap:
            return (outputs.float() * (self.scale / self.cap)).tanh_().mul_(self.cap)
        return outputs.float() if self.scale == 1 else outputs.float() * self.scale

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative, where the transform gave these `logits`."""
        if self.cap:
            return (logits / self.cap).square_().sub_(1).mul_(-self.scale)
        return self.scale

    def then(self, operator: str, *operands: Any) -> "Transform | None":
        """With one more ATen operator on [rows, length, vocabulary]; None if that is no such transform."""
        match operator.removesuffix("_"), operands:
            # A tensor is no constant: it may train, or depend on the tokens.
            case "mul" | "div" as name, [int() | float() as number] if 0 < number < math.inf:
                factor = number if name == "mul" else 1 / number
                return replace(self, scale=self.scale * factor, cap=self.cap and self.cap * factor)
            case "tanh", [] if not self.cap:
                return replace(self, cap=1.0)
            case "slice", [2 | -1, 0, int() as end] if end > 0:
                return replace(self, vocabulary=min(end, self.vocabulary or end))
        return None


PLAIN = Transform()


class Trace(TorchDispatchMode):
    """Follows the head's output to the model's logits."""

    def __init__(self) -> None:
        super().__init__()
        self.transform: Transform | None = None  # once the model has returned; None if it does more
        self._so_far: Transform | None = PLAIN
        self._latest: list[Tensor] = []  # what has been made of the head's output so far, and its aliases
        self._all: list[Tensor] = []

    def start(self, outputs: Tensor) -> None:
        if self._all or outputs.ndim != 3:
            self._so_far = None
        self._all, self._latest = [outputs], [outputs]
        self._sample = outputs.detach()[..., -1:, :].clone()

    def finish(self, logits: Tensor) -> None:
        if (found := self._so_far) and _among(logits, self._latest):
            expected = found(self._sample)[..., : found.vocabulary]
            if torch.allclose(logits.detach()[:, -1:], expected, rtol=1e-4, atol=1e-6, equal_nan=True):
                self.transform = found
        self._all, self._latest = [], []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not (self._so_far and _among([args, list((kwargs or {}).values())], self._all)):
            return result

        self._all.append(result)
        in_line = _among(args[0], self._latest) and not kwargs
        if name == "detach":  # by autograd, of what it saves, and by ZeRO-3, of each module's output
            self._latest += [result] * in_line
        else:
            self._so_far, self._latest = self._so_far.then(name, *args[1:]) if in_line else None, [result]
        return result


def _among(operand: Any, tensors: list[Tensor]) -> bool:
    if isinstance(operand, list | tuple):
        return any(_among(each, tensors) for each in operand)
    return any(operand is tensor for tensor in tensors)


def may_chunk(model: PreTrainedModel) -> bool:
    return type(model.get_output_embeddings()) in (nn.Linear, TokenHead) and not has_z_loss(model.config)


@contextmanager
def tracing(model: PreTrainedModel) -> Iterator[Trace]:
    """Around one call of the model."""
    trace = Trace()
    if not may_chunk(model):
        yield trace
        return

    own_forward, following = model.get_output_embeddings().forward, ExitStack()

    def head(states: Tensor) -> Tensor:
        following.close()
        outputs = own_forward(states).float()
        trace.start(outputs)
        following.enter_context(trace)
        return outputs

    def returned(_: nn.Module, __: Any, output: Any) -> None:
        following.close()
        trace.finish(output.logits)

    with following, head_as(model, head), model.register_forward_hook(returned):
        yield trace


@contextmanager
def head_as(model: PreTrainedModel, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    layer = model.get_output_embeddings()
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
