"""What became of each piece of a conversation: whether the template wrote it, and in which turn.

Finding a piece's words in the text proves little: two calls may share an argument, and a reply may repeat
its question. So the conversation is rendered once more with a numbered tag at each end of each piece. Less
its tags, that rendering is the text itself, and then the tags say exactly where each piece lies.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

from samestep.data.chat.conversation import REASONING_FIELDS, Arguments, Dialogue, Message, as_json
from samestep.data.chat.replies import Reply
from samestep.data.chat.template import Refused, Template

# Digits survive every filter and escape, and can stand in for a number.
_PREFIX = "7390186245"
_TAG = re.compile(_PREFIX + r"(\d{7})([01])")
# Templates look for such markers in a message, and rewrite them, so tags go between them.
_MARKUP = re.compile(r"(<\|?/?[\w:]+\|?>|\[/?[A-Z_]+\]|◁/?\w+▷)")
_OF_REASONING = re.compile(r"think|thought|reason|channel", re.IGNORECASE)

Kind = Literal["words", "reasoning", "call", "tool"]


class Shown(IntEnum):
    NOT = 0
    IN_PART = 1
    WHOLE = 2


@dataclass(frozen=True)
class TracedPiece:
    kind: Kind
    message: int | None  # None for a tool's description
    text: str
    is_number: bool = False  # then one tag stands in its place


def tag(number: int, *, closes: bool) -> str:
    return f"{_PREFIX}{number:07d}{closes:d}"


def untagged(text: str, numbers: Mapping[int, str]) -> tuple[str, dict[int, list[tuple[int, bool]]]]:
    """The text, and by piece where each tag was and whether it closes. Some tags stand for `numbers`."""
    first, *rest = _TAG.split(text)
    parts, length = [first], len(first)
    places: dict[int, list[tuple[int, bool]]] = {}
    for number, closes, following in zip(map(int, rest[::3]), rest[1::3], rest[2::3], strict=True):
        places.setdefault(number, []).append((length, closes == "1"))
        parts.append(numbers.get(number, "") + following)
        length += len(parts[-1])
    return "".join(parts), places


def trace(
    template: Template, conversation: Dialogue, text: str, replies: Sequence[Reply]
) -> Iterator[tuple[TracedPiece, Shown]]:
    """Each piece, and how much of it is where it belongs: in its own reply, or else outside all of them.

    Raises `Refused` if a piece of the context lies in a reply.
    """
    tagger = _Tagger(template)
    messages = [tagger.message(index, message) for index, message in enumerate(conversation.messages)]
    probe = template.probe(messages, *map(tagger.tool, conversation.tools))
    pieces = tagger.pieces
    numbers = {number: piece.text for number, piece in enumerate(pieces) if piece.is_number}
    plain, tags = untagged(probe, numbers)

    spans = {reply.message: reply for reply in replies}
    for number, piece in enumerate(pieces):
        own, places = spans.get(piece.message), tags.get(number, [])  # type: ignore[arg-type]
        if plain != text:  # the template acts on what the tags changed, so only the words are left
            written = text[own.start : own.end] if own else text
            yield piece, _by_its_words(piece, written, places if probe else None, is_trained=bool(own))
            continue

        if own:
            places = [place for place in places if _holds(own, *place)]
        elif any(_holds(reply, *place) for reply in replies for place in places):
            raise Refused("it puts part of the prompt in a reply's turn")
        shown = _by_its_tags(piece, places)
        yield piece, min(shown, Shown.IN_PART) if own and _is_shortened(piece, text, places) else shown

    for index, spellings in tagger.constants:
        written = text[spans[index].start : spans[index].end] if index in spans else text
        is_there = any(spelling in written for spelling in spellings)
        yield TracedPiece("call", index, spellings[0]), Shown.WHOLE if is_there else Shown.NOT


def _holds(reply: Reply, at: int, closes: bool) -> bool:
    return reply.start < at <= reply.end if closes else reply.start <= at < reply.end


def _by_its_tags(piece: TracedPiece, places: list[tuple[int, bool]]) -> Shown:
    return Shown(len({closes for _, closes in places}) * (2 if piece.is_number else 1))


def _is_shortened(piece: TracedPiece, text: str, places: list[tuple[int, bool]]) -> bool:
    """Whether less lies between its tags than it had. Escapes only add, and spaces do not count."""
    between = text[places[0][0] : places[-1][0]] if len(places) > 1 else piece.text
    return between != piece.text and len("".join(between.split())) < len("".join(piece.text.split()))


def _by_its_words(
    piece: TracedPiece, written: str, places: list[tuple[int, bool]] | None, *, is_trained: bool
) -> Shown:
    """`places` is None if the template refused the tags."""
    if piece.is_number:
        is_there = bool(re.search(rf"(?<![\w.]){re.escape(piece.text)}(?!\d)", written))
    else:
        is_there = piece.text in written or as_json(piece.text)[1:-1] in written

    if places is None:
        return Shown.WHOLE if is_there else Shown.NOT
    shown = _by_its_tags(piece, places)
    if is_there:
        return Shown.WHOLE if shown else Shown.NOT
    return min(shown, Shown.IN_PART) if is_trained else shown


class _Tagger:
    def __init__(self, template: Template) -> None:
        self._string_arguments = template.dialect.string_arguments
        self.pieces: list[TracedPiece] = []
        # Arguments that can carry no tag, such as `true`: a message, and the texts that would show one.
        self.constants: list[tuple[int, list[str]]] = []

    def message(self, index: int, message: Message) -> Message:
        tagged = {**message, "content": self._content(index, message)}
        for key in REASONING_FIELDS:
            if isinstance(message.get(key), str | list | dict):
                tagged[key] = self._reasoning(index, message[key])
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [self._call(index, call, among_others=len(calls) > 1) for call in calls]
        return tagged

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"]
        if not isinstance(description := function.get("description"), str):
            return tool
        return {**tool, "function": {**function, "description": self._text("tool", None, description)}}

    def _content(self, index: int, message: Message) -> str:
        parts = _MARKUP.split(message["content"])  # text at the even places
        if not any(part.strip() for part in parts[::2]):
            return self._text("words", index, message["content"])

        markers = [at for at in range(1, len(parts), 2) if _OF_REASONING.search(parts[at])]
        reasons_until = max(markers, default=0) if message["role"] == "assistant" else 0
        for at in range(0, len(parts), 2):
            parts[at] = self._text("reasoning" if at < reasons_until else "words", index, parts[at])
        return "".join(parts)

    def _reasoning(self, index: int, value: Any) -> Any:
        if isinstance(value, list):
            return [self._reasoning(index, item) for item in value]
        if isinstance(value, dict):
            return {
                key: item if key == "type" else self._reasoning(index, item) for key, item in value.items()
            }
        return self._text("reasoning", index, value) if isinstance(value, str) else value

    def _call(self, index: int, call: dict[str, Any], *, among_others: bool) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        self.constants.append((index, [name, as_json(name)[1:-1]]))
        if self._string_arguments and isinstance(arguments, Arguments):
            arguments = arguments.as_spelt

        # A template may look a tool up by its name, so that is tagged only where it must be.
        name = self._text("call", index, name) if among_others else name
        function = {**call["function"], "name": name, "arguments": self._argument(index, "", arguments)}
        return {**call, "function": function}

    def _argument(self, index: int, key: str, value: Any) -> Any:
        if isinstance(value, dict) and value:
            return {inner: self._argument(index, inner, item) for inner, item in value.items()}
        if isinstance(value, list) and value:
            return [self._argument(index, key, item) for item in value]
        if isinstance(value, str) and value.strip():
            return self._text("call", index, value)
        if isinstance(value, int | float) and not isinstance(value, bool):
            self.pieces.append(TracedPiece("call", index, as_json(value), is_number=True))
            return int(tag(len(self.pieces) - 1, closes=False))

        if key:
            spellings = [as_json(value), str(value)] if isinstance(value, bool) else []
            self.constants.append((index, [key, as_json(key)[1:-1], *spellings]))
        return value

    def _text(self, kind: Kind, index: int | None, text: str) -> str:
        """The tags go inside any space at the ends, which templates trim."""
        if not (words := text.strip()):
            return text
        number = len(self.pieces)
        self.pieces.append(TracedPiece(kind, index, words))
        return text.replace(words, tag(number, closes=False) + words + tag(number, closes=True), 1)
