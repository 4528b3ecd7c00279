"""A part as batches of text, each with the place to continue from once it is written."""

from collections.abc import Iterable, Iterator
from itertools import islice

from samestep.data.prepare.parts import InputPart
from samestep.data.shards.manifest import Place
from samestep.data.tokenizers import Span, Tokenizer
from samestep.data.workers import TextBatch
from samestep.errors import InputError

BATCH_CHARACTERS = 1 << 18
# A span costs about as much to hold and to send as this many characters.
_SPAN_CHARACTERS = 32


def batches(part: InputPart, tokenizer: Tokenizer, start: Place) -> Iterator[tuple[TextBatch, Place]]:
    """The text from `start` on. A batch may end inside a document.

    A document with no text is left out, separator and all. The last batch may be empty, and its place is
    just past the last file's last document.
    """
    batch: list[Span | None] = []
    size, documents = 0, start.documents

    for number in range(start.input, len(part.inputs)):
        document = start.document if number == start.input else 0
        for pieces in part.documents(number, document):
            done = start.spans if (number, document) == (start.input, start.document) else 0
            spans = _spans(tokenizer, pieces, part.origin(number))

            for count, span in enumerate(islice(spans, done, None), done + 1):
                if count == 1:
                    batch.append(None)
                    documents += 1
                batch.append(span)
                size += len(span.text) + _SPAN_CHARACTERS

                if size >= BATCH_CHARACTERS:
                    yield batch, Place(number, document, count, documents)
                    batch, size = [], 0
            document += 1
    yield batch, Place(number, document, 0, documents)


def _spans(tokenizer: Tokenizer, pieces: Iterable[str], name: str) -> Iterator[Span]:
    try:
        yield from tokenizer.spans(pieces)
    except InputError as error:
        # The reader's errors name the file, but the tokenizer's cannot.
        raise (error if name in str(error) else InputError(f"{name}: {error}")) from None
