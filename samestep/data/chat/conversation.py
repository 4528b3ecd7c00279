"""Conversations in the form that Transformers' chat templates read, from the forms that files hold."""

import ast
import difflib
import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

Message = dict[str, Any]

MESSAGE_FIELDS = ("role", "content")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
SHAREGPT_NAMES = {"role": "from", "content": "value"}
_NO_TEXT = re.compile(r"\s*+(-?\d++(\.\d*+)?|true|false|\[\]|\{\})?\s*+", re.IGNORECASE)


class Malformed(Exception):
    """A record is no conversation. The message says why; the caller knows where."""


class Dropped(Exception):
    """An example cannot be trained on. The message is the reason it is counted under."""


class Arguments(dict[str, Any]):
    """A call's arguments that the record spells as a string, which some templates want as it is."""

    def __init__(self, values: Mapping[str, Any], as_spelt: str) -> None:
        super().__init__(values)
        self.as_spelt = as_spelt


class _Null(str):
    __slots__ = ()


NO_WORDS = _Null()  # the content of a message that has null for it


@dataclass(frozen=True)
class Dialogue:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)

    @property
    def replies(self) -> list[int]:
        """The indices of the messages to train."""
        return [index for index, message in enumerate(self.messages) if _is_trained(message)]

    @property
    def texts(self) -> Iterator[str]:
        """All that a template may write out: words, reasoning, calls and tools."""
        yield from map(as_json, self.tools)
        for message in self.messages:
            yield message["content"]
            yield from (as_json(message[key]) for key in ("tool_calls", *REASONING_FIELDS) if key in message)

    @property
    def sizes(self) -> list[int]:
        """About how many characters each message has."""
        return [
            len(message["content"]) if len(message) == len(MESSAGE_FIELDS) else len(str(message))
            for message in self.messages
        ]

    def with_messages(self, messages: list[Message]) -> "Dialogue":
        return Dialogue(messages, self.tools)

    def with_message(self, index: int, message: Message) -> "Dialogue":
        return self.with_messages([*self.messages[:index], message, *self.messages[index + 1 :]])

    def through(self, index: int) -> "Dialogue":
        return self.with_messages(self.messages[: index + 1])


@dataclass(frozen=True)
class Pair(Dialogue):
    """A conversation that ends with the chosen reply, and the rejected one. Earlier replies are context."""

    rejected: Message = field(default_factory=dict)

    @property
    def sides(self) -> list[Dialogue]:
        return [
            self.with_messages([*self.messages[:-1], last]) for last in (self.messages[-1], self.rejected)
        ]


def text_of(value: Any, name: str) -> str:
    """A field's text. Null is empty, and a number is the text that JSON spells it with."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise Malformed(f"{name} should be text, not {reprlib.repr(value)}")


def is_text(value: Any) -> bool:
    """Whether a field holds any words. A number does not, even in a table that spells it as text."""
    if isinstance(value, list | dict):
        return any(map(is_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not _NO_TEXT.fullmatch(value)


def is_filled(value: Any) -> bool:
    """Whether a field holds anything, be it only 0 or false. For what is missing, pandas writes NaN."""
    if isinstance(value, list | dict):
        return any(map(is_filled, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str | bytes):
        return value.strip() not in ("", b"", "[]", "{}")
    return value is not None and value == value


@lru_cache
def unused(name: str, what: str = "a message", known: tuple[str, ...] = REASONING_FIELDS) -> str:
    """The reason under which a field that reaches no row is counted."""
    near = difflib.get_close_matches(name, known, 1, 0.75)
    meant = f", perhaps for {near[0]}" if near and name not in known else ""
    return f"had fields of {what} that are left unused ({quoted(name)}{meant})"


def quoted(name: str) -> str:
    return repr(name[:80])


def list_of(value: Any, name: str) -> list[Any]:
    """A field's list, which a table holds as a string."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    found = parsed(value)
    if not isinstance(found, list):
        raise Malformed(f"{name} should be a list, not {reprlib.repr(value)}")
    return found


def fields_of(value: Any, name: str) -> dict[str, Any]:
    """A nested object, without the nulls that Parquet gives it for the fields of its neighbours."""
    if not isinstance(value, dict):
        raise Malformed(f"{name} should be an object, not {reprlib.repr(value)}")
    return {str(key).strip().lower(): inner for key, inner in value.items() if inner is not None}


def parsed(value: Any) -> Any:
    """The list or object that a string spells, as JSON or as pandas writes it; any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, lambda text: json.loads(json.dumps(ast.literal_eval(text.strip())))):
            try:
                return parse(value)
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
    return value


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def messages_of(value: Any, name: str, names: Mapping[str, str]) -> list[Message]:
    """A list of OpenAI or ShareGPT messages. `names` has the file's own names for `role` and `content`."""
    messages: list[Message] = []
    for index, item in enumerate(list_of(value, name)):
        message = _message(item, f"{name}[{index}]", names)
        if messages and _continues(message, messages[-1]):
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def tools_of(value: Any, name: str) -> list[dict[str, Any]]:
    return [_as_function(tool, f"{name}[{index}]") for index, tool in enumerate(list_of(value, name))]


def _is_trained(message: Message) -> bool:
    """OpenAI's format gives a weight of 0 to a reply that is only context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _continues(message: Message, previous: Message) -> bool:
    """ShareGPT gives the words before a call a message of their own, but the model says both in one turn."""
    only_calls = "tool_calls" in message and not any(map(message.get, ("content", *REASONING_FIELDS)))
    return only_calls and previous["role"] == "assistant" and _is_trained(message) == _is_trained(previous)


def _message(item: Any, name: str, names: Mapping[str, str]) -> Message:
    item = parsed(item)
    rest = fields_of(item, name)
    spellings = {names.get("content", "content"), SHAREGPT_NAMES["content"]}
    has_content = any(str(key).strip().lower() in spellings for key in item)  # even if it is null
    speaker, content = (
        rest.pop(names.get(key, key), rest.pop(SHAREGPT_NAMES[key], None)) for key in MESSAGE_FIELDS
    )

    if speaker is None:
        raise Malformed(f"{name} has no role or from; it has {', '.join(rest) or 'no other fields'}")
    speaker = str(speaker).strip().lower()
    if speaker not in ROLE_OF:
        raise Malformed(f"{name} has the role {speaker!r}; the roles are {', '.join(_ROLES)}")
    role = ROLE_OF[speaker]

    calls = list_of(rest.pop("tool_calls", None), f"{name}.tool_calls")
    single = rest.pop("function_call", None)
    if speaker == "function_call":
        single, content = content, None
    if single:
        single = parsed(single)
        calls = [*calls, *(single if isinstance(single, list) else [single])]
    if calls and role != "assistant":
        raise Malformed(f"{name} calls a tool, but its role is {speaker!r}")
    if calls:
        rest["tool_calls"] = [_call(call, f"a tool call in {name}") for call in calls]
    elif not has_content:
        raise Malformed(
            f"{name} has no content or value; it has {', '.join(item)}. If its text has another name, map it "
            "in the source, as in fields: {content: text}"
        )

    return {"role": role, "content": _content(content, role, f"the content of {name}"), **rest}


def _content(value: Any, role: str, name: str) -> str:
    if value is None:
        return NO_WORDS
    if isinstance(value, list) and all(is_text_part(part) for part in value) and (value or role != "tool"):
        return "".join(part["text"] for part in value)
    if role == "tool" and isinstance(value, list | dict):
        return as_json(value)
    return text_of(value, name)


def is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict)
        and str(part.get("type")).endswith("text")
        and isinstance(part.get("text"), str)
    )


def _call(value: Any, name: str) -> dict[str, Any]:
    call = _as_function(value, name)

    # OpenAI writes the arguments as a string of JSON. Templates expect an object, and would quote the string.
    arguments = parsed(spelt := call["function"].get("arguments") or {})
    if isinstance(spelt, str) and isinstance(arguments, dict):
        arguments = Arguments(arguments, spelt)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _as_function(value: Any, name: str) -> dict[str, Any]:
    """A tool or a call, in OpenAI's wrapper whether or not the file has it."""
    found = fields_of(parsed(value), name)
    if "function" not in found:
        wrapper: dict[str, Any] = {key: found.pop(key) for key in ("id", "type") if key in found}
        found = {"type": "function", **wrapper, "function": found}

    function = fields_of(found["function"], name)
    if not isinstance(function.get("name"), str):
        raise Malformed(f"{name} names no function: {reprlib.repr(value)}")
    return {**found, "function": function}
