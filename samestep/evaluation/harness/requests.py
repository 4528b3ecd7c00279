"""The three kinds of request that a harness task makes, answered by a `Scorer`.

Every process holds all the requests and gets all the answers, and does its share of the work.
"""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from samestep.evaluation.endings import Question, ending_losses
from samestep.model.scorer import Scorer, share_out

LABEL = "tasks"


class Continuation(NamedTuple):
    context: list[int]
    ending: list[int]


class Generation(NamedTuple):
    context: list[int]
    is_done: Callable[[list[int]], bool]  # given the reply so far


def loglikelihoods(scorer: Scorer, requests: Sequence[Continuation], batch_tokens: int) -> list[float]:
    """Neighbours that share a context, as the choices of one item do, run it once."""
    groups = [
        (context, [r.ending for r in group]) for context, group in groupby(requests, lambda r: r.context)
    ]
    if not groups:
        return []

    most = max(len(endings) for _, endings in groups)
    questions = [Question(context, endings + [[]] * (most - len(endings))) for context, endings in groups]
    losses = ending_losses(scorer, questions, batch_tokens, LABEL).tolist()
    return [-loss for row, (_, endings) in zip(losses, groups, strict=True) for loss in row[: len(endings)]]


def are_greedy(
    scorer: Scorer, requests: Sequence[Continuation], logprobs: Sequence[float], batch_tokens: int
) -> list[bool]:
    """Whether greedy decoding gives each ending. One that is likelier than not needs no look."""

    def follows(request: Continuation) -> Generation:
        context, ending = request
        if scorer.context:  # cut as when its likelihood was taken
            context = context[-max(scorer.context + 1 - len(ending), 1) :]
        return Generation(context, lambda reply: reply == ending or reply != ending[: len(reply)])

    unsure = [index for index, logprob in enumerate(logprobs) if not logprob > math.log(0.5)]
    replies = greedy_replies(scorer, [follows(requests[index]) for index in unsure], batch_tokens)
    strayed = {index for index, reply in zip(unsure, replies, strict=True) if reply != requests[index].ending}
    return [index not in strayed for index in range(len(requests))]


def greedy_replies(
    scorer: Scorer, requests: Sequence[Generation], batch_tokens: int, vocab_size: int | None = None
) -> list[list[int]]:
    """All replies grow together, a token at a time. Only ids below `vocab_size` are chosen."""
    replies: list[list[int]] = [[] for _ in requests]

    def row(index: int) -> list[int]:
        return (requests[index].context + replies[index])[-(scorer.context or 0) :]

    def likeliest(batch: list[int]) -> list[int]:
        logits = scorer.next_logits(torch.tensor([row(index) for index in batch]))
        return logits[:, :vocab_size].argmax(1).tolist()

    growing = list(range(len(requests)))
    while growing:
        batches = []  # of rows of one length, since a scorer takes no padding here
        for length, group in groupby(
            sorted((len(row(index)), index) for index in growing), lambda pair: pair[0]
        ):
            alike = [index for _, index in group]
            size = max(batch_tokens // length, 1)
            batches += [alike[first : first + size] for first in range(0, len(alike), size)]

        for batch, tokens in zip(batches, share_out(scorer, batches, likeliest, LABEL), strict=True):
            for index, token in zip(batch, tokens, strict=True):
                replies[index].append(token)
        growing = [index for index in growing if not requests[index].is_done(replies[index])]
    return replies
