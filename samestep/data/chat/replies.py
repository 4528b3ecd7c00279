"""Where the replies lie in a rendered conversation.

Searching for a reply's words would fail when it repeats the question, and comparing the renderings of ever
longer openings would fail when a template rewrites earlier turns. So the conversation is rendered again with
a mark in place of the reply: what differs is the reply.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from samestep.data.chat.conversation import Dialogue
from samestep.data.chat.template import MARK, MARKED_REPLY, Refused, Template, shared_length


class Reply(NamedTuple):
    """The characters that the model would generate for one message, end-of-turn token included."""

    message: int
    start: int
    end: int


def find_replies(template: Template, conversation: Dialogue, text: str) -> Iterator[Reply]:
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


def after_prompts(
    template: Template, conversation: Dialogue, text: str, replies: Iterable[Reply]
) -> Iterator[Reply]:
    """The replies, each from exactly where the prompt for it ends. A prompt may open the reasoning."""
    for reply in replies:
        if template.header and not _opens_as_usual(template, conversation, text, reply):
            start = _end_of_prompt(template, conversation.through(reply.message - 1), text, reply.start)
            yield reply._replace(start=min(start, reply.end))
        else:
            yield reply


def _opens_as_usual(template: Template, conversation: Dialogue, text: str, reply: Reply) -> bool:
    """With the header and then plain words. Seeing that saves a rendering for each reply."""
    words = conversation.messages[reply.message]["content"].strip()
    return (
        words[:1] not in "<[◁"
        and text.endswith(template.header, 0, reply.start)
        and text[reply.start : reply.end].lstrip().startswith(words)
    )


def _end_of_prompt(template: Template, before: Dialogue, text: str, start: int) -> int:
    """Near `start`, which stays if there is no prompt that `text` continues."""
    prompt = template.probe(before.messages, *before.tools, prompt=True)
    is_continued = bool(prompt) and text.startswith(prompt)
    if is_continued and len(prompt) >= start:
        return len(prompt)

    header = prompt[shared_length(prompt, template.probe(before.messages, *before.tools)) :]
    if is_continued:
        return len(prompt) if header else start

    # Earlier turns are written otherwise once a reply follows them, so only the header can be compared.
    header = header or template.header
    for opening in (header, header.rstrip()):
        found = text.find(opening, max(start - len(opening) + 1, 0), start + len(opening) - 1)
        if opening and found >= 0:
            return found + len(opening)
    return start


def _with_own_stops_only(template: Template, conversation: Dialogue, index: int, text: str) -> str:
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


def _quoted(template: Template, conversation: Dialogue, text: str) -> list[Reply] | None:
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


def _differing(template: Template, conversation: Dialogue, text: str) -> Iterator[Reply]:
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
        start = shared_length(text, header)
        if len(header) - start > template.header_length:
            raise Refused("it changes the text before a reply according to the reply")
        yield Reply(index, start, len(text) - shared_length(text[start:][::-1], after[::-1]))


def _marked(conversation: Dialogue, indices: list[int]) -> Dialogue:
    messages = list(conversation.messages)
    for index in indices:
        name = messages[index].get("name")  # part of the header, where a template shows it
        messages[index] = MARKED_REPLY if name is None else {**MARKED_REPLY, "name": name}
    return conversation.with_messages(messages)
