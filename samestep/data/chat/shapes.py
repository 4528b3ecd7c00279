"""The shapes of instruction records. A shape is one entry in `SHAPES`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from samestep.data.chat.conversation import (
    MESSAGE_FIELDS,
    Dialogue,
    Malformed,
    Message,
    as_json,
    fields_of,
    is_filled,
    list_of,
    messages_of,
    paragraphs,
    parsed,
    text_of,
    tools_of,
)

_END_OF_TEXT = re.compile(r"(?:<\|(?:endoftext|end_of_text|im_end|eot_id)\|>|<eos>|</s>)\s*\Z")
_SPEAKER_ON_ITS_LINE = re.compile(r"^[ \t]*(Human|Assistant):", re.MULTILINE)
_SPEAKER_ANYWHERE = re.compile(r"(Human|Assistant):")


@dataclass(frozen=True)
class Fields:
    """A record's fields under their standard names."""

    values: Mapping[str, Any]
    names: Mapping[str, str]  # the file's own name for a standard one
    all_text: bool = False  # as in CSV, where a string may stand for a list
    read: set[str] = field(default_factory=set)  # the fields that were asked for

    def text(self, name: str) -> str:
        self.read.add(name)
        return text_of(self.values.get(name), self.names.get(name, name))

    def items(self, name: str) -> list[Any]:
        self.read.add(name)
        return list_of(self.values.get(name), self.names.get(name, name))

    def messages(self, name: str) -> list[Message]:
        return messages_of(self.items(name), self.names.get(name, name), self.names)

    def nested(self, name: str, what: str) -> "list[Fields]":
        return [Fields(renamed(fields_of(item, what), self.names), self.names) for item in self.items(name)]

    def holds_messages(self, name: str) -> bool:
        value = self.values.get(name)
        if self.all_text and isinstance(found := parsed(value), list) and found:
            return all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in found)
        return isinstance(value, list)


_MessageLists = list[list[Message]]


def _self_instruct(record: Fields) -> _MessageLists:
    return [
        _exchange(paragraphs(record.text("instruction"), instance.text("input")), instance.text("output"))
        for instance in record.nested("instances", "an instance")
    ] or [[]]


def _alpaca(record: Fields) -> _MessageLists:
    turns = [] if record.text("input").strip() else transcript_turns(record.text("instruction"))
    if turns:
        return [[*turns, {"role": "assistant", "content": record.text("output")}]]
    return [_instructed(record, "output")]


# The fields that mark each shape. The first match decides.
SHAPES: dict[tuple[str, ...], Callable[[Fields], _MessageLists]] = {
    ("messages",): lambda record: [record.messages("messages")],
    ("conversations",): lambda record: [record.messages("conversations")],  # ShareGPT
    ("instruction", "instances"): _self_instruct,
    ("instruction", "output"): _alpaca,
    ("instruction", "answer"): lambda record: [_instructed(record, "answer")],  # Instruct-to-Code
    ("instruction", "response"): lambda record: [_instructed(record, "response")],  # Dolly
    ("prompt", "completion"): lambda record: [_prompted(record, "completion")],
    ("prompt", "response"): lambda record: [_prompted(record, "response")],
}
_OPTIONAL_FIELDS = ("input", "context", "history", "system", "tools", "functions")
SIDES = ("chosen", "rejected")
STANDARD_FIELDS = (
    *dict.fromkeys(name for marks in SHAPES for name in marks),
    *_OPTIONAL_FIELDS,
    *SIDES,
    *MESSAGE_FIELDS,
)


def conversations_in(
    values: Mapping[str, Any], names: Mapping[str, str], *, all_text: bool = False
) -> list[Dialogue]:
    """The conversations that a record's shape gives, with no regard to its other fields."""
    return conversations_of(Fields(renamed(values, names), names, all_text))


def conversations_of(record: Fields) -> list[Dialogue]:
    """Whatever the record's shape. Raises `Malformed`."""
    return completed(record, SHAPES[_shape_of(record)](record))


def prompt_of(record: Fields) -> list[Message]:
    """What comes before the replies of a preference pair. Nothing, if no field holds it."""
    readers: dict[str, Callable[[], list[Message]]] = {
        "messages": lambda: record.messages("messages"),
        "conversations": lambda: record.messages("conversations"),
        "instruction": lambda: _instruction(record),
        "prompt": lambda: _prompt(record),
    }
    filled = [name for name in readers if is_filled(record.values.get(name))]
    return readers[max(filled, key=record.names.__contains__)]() if filled else []


def completed(record: Fields, dialogues: _MessageLists) -> list[Dialogue]:
    """With the record's tools and system prompt."""
    tools = [tool for name in ("tools", "functions") for tool in tools_of(record.items(name), name)]
    if (system := record.text("system")).strip():
        opening = {"role": "system", "content": system}
        dialogues = [messages if opening in messages[:1] else [opening, *messages] for messages in dialogues]

    try:
        as_json([dialogues, tools]).encode()
    except UnicodeEncodeError as error:
        raise Malformed(f"it holds {error.object[error.start]!r}, which is half of a character") from None
    return [Dialogue(messages, tools) for messages in dialogues]


def renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    kept = {name: value for name, value in values.items() if name not in names.values()}
    return kept | {standard: values[own] for standard, own in names.items() if own in values}


def _shape_of(record: Fields) -> tuple[str, ...]:
    present = [marks for marks in SHAPES if all(name in record.values for name in marks)]
    if not present:
        raise Malformed(
            f"its fields ({', '.join(record.values) or 'none'}) fit no known shape "
            f"({'; '.join(' + '.join(marks) for marks in SHAPES)}). If they have other names, map them "
            "in the source, as in {path: FILE, fields: {instruction: question, output: reply}}"
            + (". If it is plain text, give the source `kind: text`" if "text" in record.values else "")
        )

    # Names that the recipe maps come first. A table that mixes shapes leaves the others' columns blank.
    def evidence(marks: tuple[str, ...]) -> tuple[bool, bool]:
        filled = all(record.values[name] not in (None, "", []) for name in marks)
        return any(name in record.names for name in marks), filled

    return max(present, key=evidence)


def _exchange(prompt: str, reply: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def _instruction(record: Fields) -> list[Message]:
    prompt = paragraphs(record.text("instruction"), record.text("input"), record.text("context"))
    return [*_history(record), {"role": "user", "content": prompt}]


def _instructed(record: Fields, reply: str) -> list[Message]:
    return [*_instruction(record), {"role": "assistant", "content": record.text(reply)}]


def _history(record: Fields) -> list[Message]:
    """Earlier turns, which LLaMA-Factory's files keep as pairs of a prompt and a reply."""
    pairs = record.items("history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return record.messages("history")
    return [message for pair in pairs for message in _exchange(*(text_of(text, "history") for text in pair))]


def _prompt(record: Fields) -> list[Message]:
    if record.holds_messages("prompt"):
        prompt = record.messages("prompt")
    else:
        text = paragraphs(record.text("prompt"), record.text("input"), record.text("context"))
        prompt = [{"role": "user", "content": text}]
    return _history(record) + prompt


def _prompted(record: Fields, reply: str) -> list[Message]:
    if record.holds_messages(reply):
        return _prompt(record) + record.messages(reply)
    return [*_prompt(record), {"role": "assistant", "content": unmarked(record.text(reply))}]


def unmarked(completion: str) -> str:
    """A completion without the end-of-text marker that it was written with."""
    marker = _END_OF_TEXT.search(completion)
    if marker is None or (marker[0].startswith("</s>") and "<s>" in completion):  # that one closes HTML's <s>
        return completion
    return completion[: marker.start()]


def transcript_turns(instruction: str) -> list[Message]:
    """The turns of "Human: ... Assistant: ... Human: ... Assistant:", or none if it is no such transcript."""
    if not instruction.lstrip().startswith("Human:") or not instruction.rstrip().endswith("Assistant:"):
        return []

    # A label within a line is more likely part of the text, unless the turns cannot alternate without it.
    for pattern in (_SPEAKER_ON_ITS_LINE, _SPEAKER_ANYWHERE):
        _, *parts = pattern.split(instruction)
        speakers, texts = parts[::2], parts[1::2]
        if speakers == ["Human", "Assistant"] * (len(speakers) // 2) and not texts[-1].strip():
            break
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": text.strip()}
        for speaker, text in zip(speakers[:-1], texts[:-1], strict=True)
    ]
