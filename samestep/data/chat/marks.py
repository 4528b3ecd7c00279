"""Fields that change what a record means: marks on what is trained, labels, and media.

Each is honoured, or its record is dropped and counted. No list of names is complete, so every other field
that reaches no row is named in a note. A turn that is only context gets `weight: 0`. A part of a turn that is
only context goes between brackets, which stay with it through any change to the turn.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from samestep.data.chat.conversation import (
    REASONING_FIELDS,
    ROLE_OF,
    SHAREGPT_NAMES,
    Dialogue,
    Dropped,
    is_filled,
    is_text_part,
    parsed,
    quoted,
    unused,
)

UNTRAINED = ("58204917366194028570", "58204917366194028571")  # digits, which survive every filter and escape

_PLAIN = ({"role", "content"}, {"from", "value"})
# A mark's name, and the value that it has on what is trained. Names are compared without what parts their
# words: they arrive in lower case, so `trainOnTurn` has nothing there.
_MARKS = {
    **dict.fromkeys(["weight", "loss", "lossweight", "lossscale", "lossmask", "steplossmask"], True),
    **dict.fromkeys(["train", "training", "trainable", "trainonturn", "learn", "label", "ktotag"], True),
    **dict.fromkeys(["computeloss", "calculateloss", "useloss", "hasloss"], True),
    **dict.fromkeys(["desirable", "preferred", "chosen", "accepted"], True),
    **dict.fromkeys(["trained", "learnable", "supervise", "supervised", "istarget"], True),
    **dict.fromkeys(["shouldtrain", "dotrain", "usefortraining", "includeintraining"], True),
    **dict.fromkeys(["exclude", "excluded", "ignored", "skipped", "excludefromtraining"], False),
    **dict.fromkeys(["masked", "mask", "ignore", "skip", "noloss", "ignoreloss", "skiploss"], False),
    **dict.fromkeys(["undesirable", "rejected", "contextonly", "donottrain", "notrain"], False),
    **dict.fromkeys(["include", "included"], True),
}
# As a number, each of these may be a count.
_VERDICTS = {
    **dict.fromkeys(["thumbsup", "liked", "approved", "keep"], True),
    **dict.fromkeys(["thumbsdown", "disliked", "discard", "discarded"], False),
}
_MARK_DEPTH = 4
_LIKE_A_MARK = re.compile(r"(^|_)(loss|train|trainable|training|masks?|masked|weights?)(_|$)")
_MEDIA = re.compile(
    r"(input)?(image|img|photo|picture|screenshot|video|audio)s?"
    r"((url|uri|path|file|filename|name|id|bytes|base64|b64|data|value|feature|embed)s?)?"
    r"|pixelvalues(videos)?|inputfeatures"
)
_NUMBER = re.compile(r"\s*-?\d{1,20}(\.\d*)?(e-?\d\d?)?\s*")
_WORDS = {"true": True, "false": False, "desirable": True, "undesirable": False, "rejected": False}
_ROW_NUMBERS = ("id", "idx", "index", "indexlevel0", "unnamed0")

_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning_text", "reasoning", "thinking")
_CALL_FIELDS = ("id", "type", "function", "name", "arguments")
OTHER_ARGUMENTS = ("parameters", "args", "input")  # other tools' names for a call's arguments

_PROMPT_MARKED = "had a prompt marked to be trained, which only data.chat.train_on_prompts does"
_HINT = "; data.chat.ignore_fields overlooks a field"


def check_record(fields: Mapping[str, Any], ignored: Collection[str]) -> None:
    """Judge the fields that a record's shape does not read. Raises `Dropped`."""
    _require_no_media(fields)
    for name, is_trained in _marks(fields, ignored):
        if not is_trained:
            raise Dropped(f"marked as not to be trained ({quoted(name)}{_HINT})")
    for name, value in fields.items():
        if _LIKE_A_MARK.search(name) and _is_list_of_marks(value):
            raise _unclear(name)


def honoured(item: Any, ignored: Collection[str], changes: list[str], names: Mapping[str, str]) -> Any:
    """A message as its file has it, with its marks in the one form that training reads. Raises `Dropped`."""
    if not isinstance(item := parsed(item), dict):
        return item
    if item.keys() in _PLAIN and all(isinstance(value, str) for value in item.values()):
        return item

    message = _fields(item, ignored)
    role_key, content_key = (_key_of(name, message, changes, names) for name in SHAREGPT_NAMES)
    role = ROLE_OF.get(str(message.get(role_key)).strip().lower())
    others = {key: value for key, value in message.items() if key not in (role_key, content_key)}
    _require_no_media(others)
    is_trained = _is_trained(others, ignored)
    _check_calls(message, content_key, ignored, changes)

    if role == "assistant":
        _move_reasoning(message, content_key, ignored, changes)
    parts = message.get(content_key)
    if isinstance(parts, list) and all(map(is_text_part, parts)):
        texts = [_part(part, "text", _TEXT_PARTS, ignored, changes) for part in parts]
        if any(text.strip() and not trained for text, trained in texts):
            if any(trained and text.strip() for text, trained in texts) or message.get("tool_calls"):
                message[content_key] = bracketed(texts)
            else:
                is_trained = False

    if is_trained and role != "assistant":
        changes.append(_PROMPT_MARKED)
    if is_trained is False:
        message["weight"] = 0
    return message


def is_worth_naming(name: str, value: Any) -> bool:
    """Of a field that reaches no row: whether it holds more than a mark, or the number of its row."""
    is_row_number = _bare(name) in _ROW_NUMBERS and _flag(value) is not None
    return is_filled(value) and not is_row_number and _mark(name, value) is None


def bracketed(texts: Sequence[tuple[str, bool]]) -> str:
    """Texts joined, with the untrained ones between brackets. Space at either end stays outside them."""
    opens, closes = UNTRAINED
    texts = [(_without_brackets(text), trained) for text, trained in texts]
    joined = "".join(
        text if trained or not text.strip() else opens + text + closes for text, trained in texts
    )
    joined = re.sub(rf"\A(\s*)({opens})(\s+)", r"\1\3\2", joined)

    body, bracket, rest = joined.rpartition(closes)
    if bracket and not rest.strip():
        return body.rstrip() + closes + body[len(body.rstrip()) :] + rest
    return joined


def unbracketed(conversation: Dialogue) -> Dialogue:
    """The conversation itself, if it has no brackets."""
    messages = conversation.messages
    if not any(UNTRAINED[0] in message["content"] for message in messages):
        return conversation
    return conversation.with_messages(
        [{**message, "content": _without_brackets(message["content"])} for message in messages]
    )


def _without_brackets(text: str) -> str:
    return text.replace(UNTRAINED[0], "").replace(UNTRAINED[1], "")


def _fields(item: Mapping[Any, Any], ignored: Collection[str]) -> dict[str, Any]:
    return {name: value for key, value in item.items() if (name := str(key).strip().lower()) not in ignored}


def _unused(fields: Mapping[str, Any]) -> list[str]:
    return [unused(key) for key, value in fields.items() if is_worth_naming(key, value)]


def _key_of(name: str, message: dict[str, Any], changes: list[str], names: Mapping[str, str]) -> str:
    """Where a message has its role or its content. A second one, under another spelling, is removed."""
    own, sharegpt = names.get(name, name), SHAREGPT_NAMES[name]
    key = next((key for key in (own, sharegpt, name) if message.get(key) is not None), own)
    for other in sorted({name, sharegpt} - {key, *names.values()}):
        if message.get(other) is not None and (value := message.pop(other)) != message[key]:
            changes += _unused({other: value})
    return key


def _move_reasoning(message: dict[str, Any], key: str, ignored: Collection[str], changes: list[str]) -> None:
    """From the part that opens a reply to the field where templates look for it."""
    parts = message.get(key)
    if not isinstance(parts, list) or not parts or not isinstance(first := parts[0], dict):
        return
    holder = next((name for name in ("text", *REASONING_FIELDS) if isinstance(first.get(name), str)), None)
    if holder and first.get("type") in _REASONING_PARTS and not any(map(message.get, REASONING_FIELDS)):
        text, is_trained = _part(first, holder, _REASONING_PARTS, ignored, changes)
        if not is_trained:
            raise Dropped("a turn's reasoning is marked as not to be trained")
        message |= {key: parts[1:], "reasoning_content": text}


def _part(
    part: Mapping[str, Any], key: str, types: Sequence[str], ignored: Collection[str], changes: list[str]
) -> tuple[str, bool]:
    """The text of a part of a message, and whether it may be trained."""
    if part["type"] not in types:
        raise Dropped(f"a part of a message that is not plain text ({quoted(str(part['type']))})")
    others = _fields(part, {*ignored, "type", key})
    _require_no_media(others)
    changes += _unused(others)
    return part[key], _is_trained(others, ignored) is not False


def _check_calls(message: Mapping[str, Any], key: str, ignored: Collection[str], changes: list[str]) -> None:
    is_call = "function_call" in (message.get("role"), message.get("from"))
    for value in (message.get("tool_calls"), message.get(key if is_call else "function_call")):
        for call in map(parsed, found if isinstance(found := parsed(value), list) else [found]):
            function = parsed(call.get("function")) if isinstance(call, dict) else None
            for fields in (_fields(one, ignored) for one in (call, function) if isinstance(one, dict)):
                read = {*_CALL_FIELDS, *(() if fields.get("arguments") else OTHER_ARGUMENTS)}
                others = _fields(fields, read)
                if _is_trained(others, ignored) is False:
                    raise Dropped("one of a turn's tool calls is marked as not to be trained")
                changes += _unused(others)


def _is_trained(fields: Mapping[str, Any], ignored: Collection[str]) -> bool | None:
    """What the marks on a turn or a part say, or None if it has none."""
    for name, value in fields.items():
        flag = _flag(value)
        # As a number, `mask` means one thing to some tools and the opposite to others.
        is_clear = _mark(name, value) is not None and (name != "mask" or isinstance(flag, bool))
        if not is_clear and _LIKE_A_MARK.search(name) and (flag is not None or _is_list_of_marks(value)):
            raise _unclear(name)

    own = {name: value for name, value in fields.items() if name not in ("tool_calls", "function_call")}
    said = [is_trained for _, is_trained in _marks(own, ignored)]
    return all(said) if said else None


def _marks(fields: Mapping[str, Any], ignored: Collection[str], depth: int = 0) -> Iterator[tuple[str, bool]]:
    """Each mark's name and what it says, within objects such as `metadata` too.

    There a number is a mark only under a name that speaks of training, since `label: 0` is often a class.
    """
    for name, value in fields.items():
        if (said := _mark(name, value)) is not None:
            if not depth or isinstance(_flag(value), bool) or _LIKE_A_MARK.search(name):
                yield name, said
        elif depth < _MARK_DEPTH and isinstance(inner := parsed(value), dict):
            found = _marks(_fields(inner, ignored), ignored, depth + 1)
            yield from ((f"{name}.{within}", is_trained) for within, is_trained in found)


def _mark(name: str, value: Any) -> bool | None:
    """Whether a field says to train, or None if it is no mark."""
    if (flag := _flag(value)) not in (0, 1):
        return None
    marks = _MARKS | _VERDICTS if isinstance(flag, bool) else _MARKS
    trained = marks.get(_bare(name), marks.get(_bare(name).removeprefix("is")))
    return None if trained is None else flag == trained


@lru_cache
def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


def _flag(value: Any) -> bool | float | None:
    """A truth or a number, which a table may hold as text. None for anything else."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    is_number = isinstance(value, int | float | str) and _NUMBER.fullmatch(str(value))
    return float(value) if is_number else None


def _is_list_of_marks(value: Any) -> bool:
    found = parsed(value)
    return isinstance(found, list) and any(
        isinstance(item, dict | list) or _flag(item) is not None for item in found
    )


def _unclear(name: str) -> Dropped:
    return Dropped(f"a mark other than 0 or 1 on a turn or a part of one ({quoted(name)}{_HINT})")


def _require_no_media(fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if _MEDIA.fullmatch(_bare(name)) and is_filled(parsed(value)) and _flag(value) is not False:
            raise Dropped(f"comes with media, and only text is trained ({quoted(name)}{_HINT})")
