"""Cutting a long document into spans that encode apart, in any process, to the ids of the whole.

No rule says where every tokenizer may be cut, so each cut is tried out: the text around it must give the
same ids in two parts as in one.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from samestep.data.tokenizers.encoders import Encoder, TokenIds
from samestep.errors import InputError

SPAN_CHARS = 1 << 17
MAX_SPAN_CHARS = 1 << 21
_LOOKAHEAD = 512  # text further than this past a cut is taken not to change the tokens before it
_TRIES = 256
_NEUTRAL = "\ue000"  # a lead that takes a tokenizer's opening space, and joins nothing after it
_WORD_END = re.compile(r"(?<=\S)\s")


class Span(NamedTuple):
    """Part of a document."""

    text: str
    # Encoded before `text`, then dropped: many tokenizers treat the start of a text specially.
    lead: str = ""


def encode_span(encode: Encoder, span: Span) -> TokenIds:
    return encode(span.lead + span.text)[len(encode(span.lead)) :] if span.lead else encode(span.text)


def cut_into_spans(encode: Encoder, pieces: Iterable[str]) -> Iterator[Span]:
    """The spans depend on the document alone, not on the pieces in which it arrives."""
    text, lead, size = "", "", SPAN_CHARS
    for piece in pieces:
        text, start = text + piece, 0
        while len(text) - start > size:
            if found := _find_cut(encode, Span(text[start : start + size], lead)):
                length, next_lead = found
                yield Span(text[start : start + length], lead)
                start, lead, size = start + length, next_lead, SPAN_CHARS
            elif (size := 2 * size) > MAX_SPAN_CHARS:
                raise InputError(
                    f"a document runs for over {MAX_SPAN_CHARS:,} characters with no place where the "
                    f"tokenizer can cut it, from {text[start : start + 40]!r}. Add line breaks, or remove it."
                )
        text = text[start:]
    if text:
        yield Span(text, lead)


def _find_cut(encode: Encoder, span: Span) -> tuple[int, str] | None:
    """A cut near the end of `span`, and the lead of what follows it."""
    last = len(span.text) - _LOOKAHEAD

    # What ends a word does not depend on text far before it, so a little context is enough.
    word_ends = list(_WORD_END.finditer(span.text, max(last - 16 * _LOOKAHEAD, _LOOKAHEAD), last))
    for word_end in reversed(word_ends[-8:]):
        cut = word_end.start()
        nearby = Span(span.text[cut - _LOOKAHEAD : cut + _LOOKAHEAD])
        if found := _first_that_holds(encode, nearby, [_LOOKAHEAD]):
            return cut, found[1]

    # Inside a word, as in a run of digits, tokens are counted off from its very start.
    return _first_that_holds(encode, span, range(last, last - _TRIES, -1))


def _first_that_holds(encode: Encoder, span: Span, cuts: Iterable[int]) -> tuple[int, str] | None:
    whole = encode_span(encode, span)
    for cut in cuts:
        for lead in ("", span.text[cut - 1], span.text[cut - 128 : cut], _NEUTRAL):
            after = encode_span(encode, Span(span.text[cut:], lead))
            if not len(after) and span.text[cut:].isspace():
                continue  # spaces that are dropped at the end of a text count again once a word follows
            boundary = len(whole) - len(after)
            if boundary < 0 or not np.array_equal(whole[boundary:], after):
                continue
            if np.array_equal(whole[:boundary], encode_span(encode, Span(span.text[:cut], span.lead))):
                return cut, lead
            break
    return None
