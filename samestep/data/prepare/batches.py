"""Inputs as batches of text, each with the place to continue from once it is written."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from samestep.data.prepare.inputs import Input
from samestep.data.shards.manifest import Place
from samestep.data.tokenizers import Span, Tokenizer
from samestep.data.workers import Batch
from samestep.errors import InputError

BATCH_CHARACTERS = 1 << 18
# A span costs about as much to hold and to send as this many characters.
_SPAN_CHARACTERS = 32


def batches(inputs: Sequence[Input], tokenizer: Tokenizer, start: Place) -> Iterator[tuple[Batch, Place]]:
    """The text from `start` on. A batch may end inside a document, but holds only one split.

    A document with no text is left out, separator and all.
    """
    batch: list[Span | None] = []
    size, place = 0, start
    documents = start.documents

    for number in range(start.input, len(inputs)):
        if batch and inputs[number].entry.split != inputs[number - 1].entry.split:
            yield batch, place
            batch, size = [], 0

        first = start.document if number == start.input else 0
        for document, pieces in enumerate(inputs[number].documents(first), first):
            done = start.spans if (number, document) == (start.input, start.document) else 0
            spans = _spans(tokenizer, pieces, inputs[number])

            for count, span in enumerate(islice(spans, done, None), done + 1):
                if count == 1:
                    batch.append(None)
                    documents += 1
                batch.append(span)
                size += len(span.text) + _SPAN_CHARACTERS
                place = Place(number, document, count, documents)

                if size >= BATCH_CHARACTERS:
                    yield batch, place
                    batch, size = [], 0
    if batch:
        yield batch, place


def _spans(tokenizer: Tokenizer, pieces: Iterable[str], given: Input) -> Iterator[Span]:
    try:
        yield from tokenizer.spans(pieces)
    except InputError as error:
        # The reader's errors name the file, but the tokenizer's cannot.
        name = str(given.origin) if isinstance(given.origin, Path) else str(given.origin.hub)
        raise (error if name in str(error) else InputError(f"{name}: {error}")) from None
