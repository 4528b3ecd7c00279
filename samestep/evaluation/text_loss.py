"""Loss on any text, read as training reads it and never held whole."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

import numpy as np
import torch
from tqdm import tqdm

from samestep.data.rows import Ids
from samestep.data.tokenizers import Tokenizer
from samestep.errors import InputError
from samestep.evaluation.validation import perplexity
from samestep.model.scorer import Scorer


@dataclass(frozen=True)
class TextLoss:
    """How well a model predicts a text."""

    loss: float  # the mean over `tokens`, in nats
    perplexity: float
    bits_per_byte: float  # the summed loss over `bytes`, so comparable between tokenizers
    tokens: int  # those predicted: all but the very first, separators included
    bytes: int  # of the predicted text, as UTF-8
    documents: int
    seq_len: int

    def as_dict(self) -> dict[str, float]:
        return asdict(self)


class _Text:
    """Documents as one stream of ids, counted as they pass."""

    def __init__(self, documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> None:
        self._documents = documents
        self._tokenizer = tokenizer
        self.documents = 0
        self.bytes = 0

    def __iter__(self) -> Iterator[Ids]:
        separator = [] if self._tokenizer.separator is None else [self._tokenizer.separator]
        for document in self._documents:
            opened = False
            for span in self._tokenizer.spans(self._counted(document)):
                ids = self._tokenizer.encode_span(span).astype(np.int64)
                if len(ids) and not opened:
                    if not separator and not self.documents:  # nothing predicts the first token
                        self.bytes -= len(self._tokenizer.decode(ids[:1].tolist()).encode())
                    opened = True
                    self.documents += 1
                    yield np.array(separator, np.int64)
                yield ids

    def _counted(self, pieces: Iterable[str]) -> Iterator[str]:
        for piece in pieces:
            self.bytes += len(piece.encode(errors="replace"))
            yield piece


def text_loss(
    scorer: Scorer,
    tokenizer: Tokenizer,
    documents: Iterable[Iterable[str]],
    *,
    seq_len: int,
    batch_tokens: int,
) -> TextLoss:
    """Join the documents, each after a separator, and score rows of `seq_len` that do not overlap."""
    text = _Text(documents, tokenizer)
    total, tokens = 0.0, 0
    with tqdm(desc="loss", unit=" tokens", unit_scale=True, leave=False, delay=2, disable=None) as progress:
        for input_ids, targets in _batches(text, seq_len, max(batch_tokens // seq_len, 1)):
            losses = scorer.token_losses(torch.from_numpy(input_ids), torch.from_numpy(targets))
            total += losses.double().sum().item()
            tokens += targets.size
            progress.update(targets.size)

    if not tokens or text.bytes <= 0:
        raise InputError("data: holds too little text to predict any of it. Give a longer text.")
    loss, bits_per_byte = total / tokens, total / math.log(2) / text.bytes
    return TextLoss(loss, perplexity(loss), bits_per_byte, tokens, text.bytes, text.documents, seq_len)


def _batches(stream: Iterable[Ids], seq_len: int, rows: int) -> Iterator[tuple[Ids, Ids]]:
    """Inputs and targets, [rows, seq_len] at most. A batch's last target is the next one's first input."""
    pending = np.empty(0, np.int64)

    def take(count: int, length: int) -> tuple[Ids, Ids]:
        nonlocal pending
        taken, pending = pending[: count * length + 1], pending[count * length :]
        return taken[:-1].reshape(count, length), taken[1:].reshape(count, length)

    for ids in stream:
        pending = np.concatenate([pending, ids])
        while len(pending) > rows * seq_len:
            yield take(rows, seq_len)

    if len(pending) > seq_len:
        yield take((len(pending) - 1) // seq_len, seq_len)
    if len(pending) > 1:
        yield take(1, len(pending) - 1)
