"""Choosing the tokens of a reply, one at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from samestep.config.evaluation import Sampling
from samestep.console import warn

MIN_TEMPERATURE = 1e-6  # dividing by much less overflows, and the draw is greedy by then


class Sample(NamedTuple):
    prompt: str
    reply: str


@dataclass(frozen=True)
class Sampler:
    """A model, as generation sees it."""

    next_logits: Callable[[Tensor], Tensor]  # ids [1, length] to logits [1, vocabulary], on the CPU
    context: int | None
    vocab_size: int  # the tokenizer's: a model may have rows beyond it, which spell nothing
    stop_ids: Collection[int]
    agree: Callable[[int | None], int | None] = lambda token: token  # makes one choice of all processes'

    def reply(self, prompt: Sequence[int], sampling: Sampling, generator: torch.Generator) -> Iterator[int]:
        """The tokens that follow `prompt`, up to but without the one that ends the reply."""
        ids = list(prompt)
        for _ in range(sampling.max_new_tokens):
            so_far = torch.tensor([ids])
            logits = self.next_logits(so_far[:, -self.context :] if self.context else so_far)
            token = self.agree(_choose(logits[:, : self.vocab_size], so_far, sampling, generator))

            if token is None:
                warn("the model's logits are not finite, so the reply ends here. fp16 may have overflowed.")
                return
            if token in self.stop_ids:
                return
            ids.append(token)
            yield token


def _choose(logits: Tensor, so_far: Tensor, sampling: Sampling, generator: torch.Generator) -> int | None:
    if sampling.repetition_penalty != 1:
        logits = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(so_far, logits)
    if not logits.max().isfinite():
        return None
    if sampling.greedy or sampling.temperature < MIN_TEMPERATURE:
        return int(logits.argmax())

    logits = TemperatureLogitsWarper(sampling.temperature)(so_far, logits)
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(so_far, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(so_far, logits)
    return int(torch.multinomial(logits.softmax(-1), 1, generator=generator))
