"""The language-model head and its loss, a chunk of tokens at a time.

The logits of a whole batch are never held, and never computed twice: the gradient of a cross-entropy is
known as soon as its logits are, so each chunk adds to the gradients during the forward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Logits in a chunk. A CPU wants them near its cache; a GPU wants large products.
CHUNK_LOGITS = {"cpu": 1 << 23, "mps": 1 << 25, "cuda": 1 << 28}
LEAST_CHUNK_TOKENS = 128
# Tensor cores are much slower on a vocabulary that is no multiple of this.
VOCABULARY_MULTIPLE = 128

# From a chunk's logits [tokens, padded vocabulary], its targets, the true vocabulary and a scale, to the
# summed loss and the logits' scaled gradient.
Step = Callable[[Tensor, Tensor, int, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None
    dtype: torch.dtype  # of the products
    compiled: bool = False

    def loss(self, hidden: Tensor, targets: Tensor, scale: float) -> Tensor:
        """`scale` times the fp32 sum of the losses of `hidden` [tokens, width]. Every target counts.

        In fp16 the gradients survive only if `scale` is about what they are finally multiplied by.
        """
        return _ChunkedLoss.apply(hidden, self.weight, self.bias, targets, scale, self)

    def token_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each token's fp32 loss, with no gradient."""
        weight, bias = self.operands()
        size = self.chunk_tokens()
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        for first in range(0, len(hidden), size):
            chunk = slice(first, first + size)
            logits = functional.linear(hidden[chunk].to(self.dtype), weight, bias)[:, : len(self.weight)]
            losses[chunk] = functional.cross_entropy(logits.float(), targets[chunk], reduction="none")
        return losses

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """The weight and bias as the product takes them: in half precision, with padded rows."""
        weight = self.weight.to(self.dtype)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        if self.dtype == torch.float32 or not (extra := -len(weight) % VOCABULARY_MULTIPLE):
            return weight, bias
        padded_bias = None if bias is None else functional.pad(bias, (0, extra))
        return functional.pad(weight, (0, 0, 0, extra)), padded_bias

    def chunk_tokens(self) -> int:
        return chunk_tokens(self.weight.device.type, *self.weight.shape)


def chunk_tokens(device_type: str, vocabulary: int, width: int) -> int:
    # Each chunk reads the whole weight and its gradient, which a wider model must spread over more tokens.
    tokens = max(CHUNK_LOGITS[device_type] // vocabulary, width // 2, LEAST_CHUNK_TOKENS)
    return tokens - tokens % LEAST_CHUNK_TOKENS


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        _weight: Tensor,
        _bias: Tensor | None,
        targets: Tensor,
        scale: float,
        head: Head,
    ) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            loss, ctx.gradients = _loss_and_gradients(head, hidden, targets, scale, ctx.needs_input_grad)
        return loss * scale

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd can keep a gradient without copying it only if nothing else refers to it.
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if found is None else found.mul_(upstream[0]) for found in gradients), None, None, None


def _loss_and_gradients(
    head: Head, hidden: Tensor, targets: Tensor, scale: float, needed: tuple[bool, ...]
) -> tuple[Tensor, tuple[Tensor, Tensor | None, Tensor | None]]:
    weight, bias = head.operands()
    vocabulary, size = len(head.weight), head.chunk_tokens()
    exact = head.dtype == torch.float32

    # In fp32 nothing underflows, so the scale can wait for the smaller tensors.
    step: Step = _step_in_place if exact and hidden.is_cpu else _compiled_step() if head.compiled else _step
    early, late = (1.0, scale) if exact else (scale, 1.0)
    early_scale = hidden.new_full((), early, dtype=torch.float32)

    loss = hidden.new_zeros((), dtype=torch.float32)
    d_hidden = torch.empty_like(hidden)
    d_weight = torch.zeros_like(head.weight, dtype=torch.float32) if needed[1] else None
    d_bias = loss.new_zeros(vocabulary) if needed[2] else None
    space = weight.new_empty(min(size, len(hidden)), len(weight))

    for first in range(0, len(hidden), size):
        chunk = slice(first, first + size)
        inputs = hidden[chunk].to(head.dtype)
        logits = torch.mm(inputs, weight.T, out=space[: len(inputs)])
        if bias is not None:
            logits += bias

        chunk_loss, d_logits = step(logits, targets[chunk], vocabulary, early_scale)
        loss += chunk_loss
        d_hidden[chunk] = d_logits @ weight
        if d_weight is not None and exact:
            d_weight.addmm_(d_logits.T, inputs, alpha=late)
        elif d_weight is not None:
            d_weight += (d_logits.T @ inputs)[:vocabulary]
        if d_bias is not None:
            d_bias.add_(d_logits.sum(0, dtype=torch.float32)[:vocabulary], alpha=late)
    return loss, (d_hidden.mul_(late), d_weight, d_bias)


def _step(logits: Tensor, targets: Tensor, vocabulary: int, scale: Tensor) -> tuple[Tensor, Tensor]:
    ids = torch.arange(logits.shape[1], device=logits.device)
    scores = logits.float().masked_fill(ids >= vocabulary, -torch.inf)
    total = scores.logsumexp(1, keepdim=True)

    loss = (total - logits.gather(1, targets[:, None]).float()).sum()
    d_logits = (scores - total).exp() - (ids == targets[:, None]).float()
    return loss, (d_logits * scale).to(logits.dtype)


def _step_in_place(logits: Tensor, targets: Tensor, vocabulary: int, scale: Tensor) -> tuple[Tensor, Tensor]:
    """For fp32 on a CPU, with no padding and a scale of 1: one exponential, and no second buffer."""
    column = targets[:, None]
    chosen, top = logits.gather(1, column), logits.amax(1, keepdim=True)
    total = logits.sub_(top).clamp_(min=_LEAST_EXPONENT).exp_().sum(1, keepdim=True)

    d_logits = logits.div_(total).scatter_add_(1, column, torch.full_like(chosen, -1))
    return (top - chosen + total.log()).sum(), d_logits


# Far below what a sum in fp32 can feel, and above the denormal numbers on which a CPU crawls.
_LEAST_EXPONENT = -50.0


@cache
def _compiled_step() -> Step:
    return torch.compile(_step)
