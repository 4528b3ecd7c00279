"""What is left of a job, cut into parts that can be read at the same time, and those into batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from samestep.config.data import Source
from samestep.data.prepare.inputs import Input
from samestep.data.reading.hub import HubSplit
from samestep.data.shards.manifest import HubFile, Place, Unfinished
from samestep.data.tokenizers import Span, Tokenizer
from samestep.data.workers import TextBatch
from samestep.errors import InputError

# Smaller local files are read together.
PART_BYTES = 1 << 22
# What a file is taken to weigh: a local one at least, and one on the Hub, whose size is not asked for.
_LEAST_BYTES = 1 << 12
_HUB_FILE_BYTES = 1 << 28

BATCH_CHARACTERS = 1 << 18
# A span costs about as much to hold and to send as this many characters.
_SPAN_CHARACTERS = 32


@dataclass(frozen=True)
class InputPart:
    """Neighbouring local files of one split, or one file of a Hub data set.

    A place in a part counts from the part's first input, and from the first document of a Hub file.
    """

    first: int  # among the job's inputs
    inputs: Sequence[Input]
    hub: HubSplit | None = None
    file: HubFile = field(default_factory=HubFile)
    start: Place = field(default_factory=Place)

    @property
    def bytes(self) -> int:
        return _HUB_FILE_BYTES if self.hub else sum(map(_weight, self.inputs))

    def origin(self, number: int) -> str:
        return self.hub.name if self.hub else str(self.inputs[number].origin)

    def documents(self, number: int, skip: int) -> Iterator[Iterable[str]]:
        if self.hub:
            return self.hub.documents(self.file.number, skip, self.file.earlier)
        return islice(self.inputs[number].documents(), skip, None)

    def advanced(self, before: Unfinished, place: Place, *, finished: bool) -> Unfinished:
        """The job's state at a place in this part, from its state `before` the part."""
        file, document = self.file, self.file.earlier + place.document
        documents = before.place.documents + place.documents
        if not finished:
            place = Place(self.first + place.input, document, place.spans, documents)
        elif self.hub and file.number + 1 < self.hub.files:
            place, file = Place(self.first, document, 0, documents), HubFile(file.number + 1, document)
        else:
            place, file = Place(self.first + len(self.inputs), 0, 0, documents), HubFile()
        return before.model_copy(update={"place": place, "file": file})


def parts_after(state: Unfinished, inputs: Sequence[Input]) -> list[InputPart]:
    """Only the first knows how many documents come before its Hub file."""
    place = state.place
    parts: list[InputPart] = []
    for first, group in _groups(inputs, place.input):
        if not isinstance(source := group[0].origin, Source):
            parts.append(InputPart(first, group))
            continue

        hub, file = HubSplit(source), HubFile()
        if first == place.input:
            file = state.file or HubFile(*hub.locate(place.document))
        parts.append(InputPart(first, group, hub, file))
        parts += [
            InputPart(first, group, hub, HubFile(number)) for number in range(file.number + 1, hub.files)
        ]

    if parts:
        parts[0] = replace(parts[0], start=Place(0, place.document - parts[0].file.earlier, place.spans))
    return parts


def _groups(inputs: Sequence[Input], start: int) -> Iterator[tuple[int, Sequence[Input]]]:
    size = 0
    for end in range(start + 1, len(inputs) + 1):
        last, following = inputs[end - 1], inputs[end] if end < len(inputs) else None
        size += _weight(last)
        if (
            size >= PART_BYTES
            or following is None
            or following.entry.split != last.entry.split
            or any(isinstance(given.origin, Source) for given in (last, following))
        ):
            yield start, inputs[start:end]
            start, size = end, 0


def _weight(given: Input) -> int:
    return max(given.entry.bytes or 0, _LEAST_BYTES)


def batches(part: InputPart, tokenizer: Tokenizer, start: Place) -> Iterator[tuple[TextBatch, Place]]:
    """The text from `start` on. Each batch has the place to continue from, which may be inside a document.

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
