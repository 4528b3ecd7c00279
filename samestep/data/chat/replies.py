"""Where the replies lie in a rendered conversation.

Searching for a reply's words would fail when it repeats the question, and comparing the renderings of ever
longer openings would fail when a template rewrites earlier turns. So the conversation is rendered again with
a mark in place of the reply: what differs is the reply.
"""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from samestep.data.chat.conversation import Conversation
from samestep.data.chat.template import MARK, MARKED_REPLY, Refused, Template


class Reply(NamedTuple):
    """The characters that the model would generate for one message, end-of-turn token included."""

    message: int
    start: int
    end: int


def find_replies(template: Template, conversation: Conversation, text: str) -> Iterator[Reply]:
    """The trained replies in `text`, the conversation's rendering, in order. Raises `Refused`."""
    found = _quoted(template, conversation, text) or _differing(template, conversation, text)
    for message, start, end in found:
        if text.endswith(template.lead_in, 0, start):
            start -= len(template.lead_in)
        end += next((len(ending) for ending in template.endings if text.startswith(ending, end)), 0)

        # What follows a call can depend on it, so the difference may run past the turn.
        if "tool_calls" in conversation.messages[message]:
            own = _with_own_stops_only(template, conversation, message, text)
            stops = [at + len(token) for token in template.stop_tokens if (at := own.find(token, start)) >= 0]
            end = min(stops, default=end)
        yield Reply(message, start, end)


def _with_own_stops_only(template: Template, conversation: Conversation, index: int, text: str) -> str:
    """`text` with the stop tokens that one message spells blotted out, which leaves the template's own."""
    message = conversation.messages[index]
    blotted = _blotted(message, template.stop_tokens)
    if blotted == message:
        return text

    own = template.render(conversation.with_message(index, blotted))
    if len(own) != len(text):
        raise Refused("it edits a tool call that spells the end of a turn")
    return own


def _blotted(value: Any, tokens: list[str]) -> Any:
    """Only the tokens' letters change, so that a template escapes them to the same length."""
    if isinstance(value, dict):
        return {_blotted(key, tokens): _blotted(item, tokens) for key, item in value.items()}
    if isinstance(value, list):
        return [_blotted(item, tokens) for item in value]
    if isinstance(value, str):
        for token in tokens:
            value = value.replace(token, re.sub("[A-Za-z]", "x", token))
    return value


def _quoted(template: Template, conversation: Conversation, text: str) -> list[Reply] | None:
    """All the replies from one rendering, provided the template copies each, whole or trimmed."""
    replies = conversation.replies
    if any("tool_calls" in conversation.messages[index] for index in replies):
        return None
    first, *between = template.render(_marked(conversation, replies)).split(MARK)
    if len(between) != len(replies) or not text.startswith(first):
        return None

    found, start = [], len(first)
    for index, following in zip(replies, between, strict=True):
        content = conversation.messages[index]["content"]
        words = content if text.startswith(content + following, start) else content.strip()
        if not text.startswith(words + following, start):
            return None
        found.append(Reply(index, start, start + len(words)))
        start += len(words) + len(following)
    return found if start == len(text) else None


def _differing(template: Template, conversation: Conversation, text: str) -> Iterator[Reply]:
    """The replies one rendering at a time, whatever the template makes of them."""
    for index in conversation.replies:
        marked = _marked(conversation, [index])
        try:
            before, found, after = template.render(marked).partition(MARK)
        except Refused:  # some refuse a tool's result that no call asked for
            before, found, after = template.render(marked.through(index)).partition(MARK)
        if not found:
            continue

        # The end of the turn's header may differ too, where it holds an empty block for reasoning.
        header = before.removesuffix(template.lead_in)
        start = _shared_length(text, header)
        if len(header) - start > template.header_length:
            raise Refused("it changes the text before a reply according to the reply")
        yield Reply(index, start, len(text) - _shared_length(text[start:][::-1], after[::-1]))


def _shared_length(first: str, second: str) -> int:
    if first.startswith(second):
        return len(second)
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _marked(conversation: Conversation, indices: list[int]) -> Conversation:
    messages = list(conversation.messages)
    for index in indices:
        name = messages[index].get("name")  # part of the header, where a template shows it
        messages[index] = MARKED_REPLY if name is None else {**MARKED_REPLY, "name": name}
    return conversation.with_messages(messages)
