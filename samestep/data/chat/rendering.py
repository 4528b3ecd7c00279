"""A conversation as the text that a template makes of it, with nothing lost on the way."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from samestep.data.chat.conversation import (
    NO_WORDS,
    REASONING_FIELDS,
    Arguments,
    Dialogue,
    Dropped,
    unused,
)
from samestep.data.chat.marks import UNTRAINED, bracketed, is_worth_naming, unbracketed
from samestep.data.chat.pieces import Shown, trace
from samestep.data.chat.repairs import versions
from samestep.data.chat.replies import Reply, after_prompts, find_replies
from samestep.data.chat.template import QUESTION, Refused, Template

_CUT_AT_BLANK = "cut at a turn, before an empty reply"
_REASONING_LEFT_OUT = "had reasoning that the template leaves out"
_TEXT_LEFT_OUT = "had a message of which the template leaves a part out, such as its reasoning"
_AS_PARTS = "had text, now given as the list of parts that the template takes"
_CALLS_RESPELT = "had tool calls in a form that the template does not take, now in its own"
_AS_PYTHON = "had arguments in JSON, now as Python prints them, since the template does not use `tojson`"

_KNOWN_FIELDS = {"role", "content", "name", "id", "tool_calls", "tool_call_id"}


@dataclass(frozen=True)
class Rendering:
    conversation: Dialogue  # as it was rendered, after any changes
    text: str
    replies: list[Reply]
    changes: list[str]  # the reasons it is counted under
    holes: list[tuple[int, int]] = field(default_factory=list)  # characters that are never trained


def render(template: Template, conversation: Dialogue, *, train_on_prompts: bool = False) -> Rendering:
    """The least changed form of which the template loses no reply, call or message. Raises `Dropped`."""
    whole = conversation
    conversation = answered(whole)
    cuts = [] if conversation is whole else [_CUT_AT_BLANK]
    if train_on_prompts:
        conversation = _with_masked_prompts_bracketed(conversation)

    refusals = []
    for version, changes in versions(template, conversation):
        try:
            rendering = _checked(template, version)
            if train_on_prompts:
                rendering = _with_masked_replies_as_holes(template, rendering)
        except Refused as error:
            refusals.append(str(error))
        else:
            left = _unused_fields(template, conversation, rendering)
            return replace(rendering, changes=[*cuts, *changes, *rendering.changes, *left])
    raise Dropped(f"refused by the template ({refusals[0].rstrip('.')})")


def draft(template: Template, conversation: Dialogue, last: int) -> str:
    """About the text through one message, unchecked. Empty if the template refuses it."""
    messages = unbracketed(conversation.through(last)).messages
    # Templates leave out the reasoning that a question follows.
    if messages[-1]["role"] != "user" and any(m["role"] == "user" for m in conversation.messages[last:]):
        messages = [*messages, QUESTION]
    forms = versions(template, conversation.with_messages(messages))
    return next(filter(None, (template.probe(form.messages, *form.tools) for form, _ in forms)), "")


def answered(conversation: Dialogue) -> Dialogue:
    """The part before the first empty reply, which would teach the model to say nothing."""
    messages, replies = conversation.messages, conversation.replies
    blank = [not message["content"].strip() and "tool_calls" not in message for message in messages]
    if all(blank):
        raise Dropped("empty")
    if not replies:
        raise Dropped("no reply")
    if blank[replies[0]]:
        raise Dropped("empty reply")
    opening = range(replies[0])
    asked = [index for index in opening if messages[index]["role"] == "user"] or opening
    if asked and all(blank[index] for index in asked):
        raise Dropped("empty prompt")

    for last, following in pairwise(replies):
        if blank[following]:
            return conversation.through(last)
    return conversation


def require_each_reply(conversation: Dialogue, text: str, replies: Sequence[Reply]) -> None:
    """A template passes over what it does not know in silence."""
    if len(replies) != len(conversation.replies):
        raise Refused("it leaves a reply out")
    if any(reply.end > following.start for reply, following in pairwise(replies)):
        raise Refused("it does not end each reply")
    if any(tool["function"]["name"] not in text for tool in conversation.tools):
        raise Refused("it leaves a tool out")


def _checked(template: Template, version: Dialogue) -> Rendering:
    conversation = unbracketed(version)
    text = template.render(conversation)
    replies = _replies(template, conversation, text)

    require_each_reply(conversation, text, replies)
    if template.end_of_turn and not all(_is_ended(template, conversation, text, reply) for reply in replies):
        raise Refused("it does not end each reply")

    losses = [] if _is_quoted(conversation, text, replies) else _losses(template, conversation, text, replies)
    changes = [*_respellings(template, conversation), *losses]
    holes = [] if conversation is version else _holes(template, version, text)
    return Rendering(version, text, replies, changes, holes)


def _replies(template: Template, conversation: Dialogue, text: str) -> list[Reply]:
    return list(after_prompts(template, conversation, text, find_replies(template, conversation, text)))


def _is_ended(template: Template, conversation: Dialogue, text: str, reply: Reply) -> bool:
    """Some templates make one turn of two replies in a row."""
    following = conversation.messages[reply.message + 1 : reply.message + 2]
    if any(message["role"] == "assistant" for message in following):
        return True
    return text.endswith((*template.endings, *template.stop_tokens), reply.start, reply.end)


def _is_quoted(conversation: Dialogue, text: str, replies: Sequence[Reply]) -> bool:
    """Whether it is all words, each message in its place and in order, which saves tracing them."""
    if conversation.tools:
        return False

    position, coming = 0, list(reversed(replies))
    for index, message in enumerate(conversation.messages):
        if any(key in message for key in ("tool_calls", *REASONING_FIELDS)):
            return False
        words = message["content"].strip()
        if coming and coming[-1].message == index:
            _, start, position = coming.pop()
            found = text.find(words, start, position)
        else:
            found = text.find(words, position, coming[-1].start if coming else len(text))
            position = found + len(words)
        if found < 0:
            return False
    return True


def _losses(template: Template, conversation: Dialogue, text: str, replies: list[Reply]) -> list[str]:
    """Templates leave reasoning out on purpose, in earlier turns or in all, so that is only counted."""
    traced = list(trace(template, conversation, text, replies))
    spoken = {piece.message for piece, shown in traced if shown and piece.kind != "reasoning"}
    heard = {piece.message for piece, shown in traced if shown}
    whole = {(piece.message, piece.kind, piece.text) for piece, shown in traced if shown == Shown.WHOLE}
    trained = {reply.message for reply in replies}

    losses = []
    for piece, shown in traced:
        if shown == Shown.WHOLE:
            continue
        if piece.message is None:
            raise Refused("it leaves a tool out")
        message = conversation.messages[piece.message]
        if piece.kind == "call":
            raise Refused("it leaves a tool call or an argument out")

        if piece.kind == "reasoning":
            if piece.message in trained and piece.message not in heard:
                raise Refused("it leaves a reply out")
            if (piece.message, piece.kind, piece.text) not in whole:  # some files give it under two names
                losses.append(_REASONING_LEFT_OUT)
        elif "tool_calls" in message:
            raise Refused("it does not put the words beside a tool call in the call's turn")
        elif piece.message not in spoken:
            raise Refused(f"it leaves a message of the {message['role']} out")
        else:
            losses.append(_TEXT_LEFT_OUT)
    return losses


def _respellings(template: Template, conversation: Dialogue) -> Iterator[str]:
    """Where the template's dialect is not the record's own."""
    dialect = template.dialect
    if dialect.text_parts:
        yield _AS_PARTS
    for message in conversation.messages:
        for call in message.get("tool_calls", ()):
            arguments = call["function"]["arguments"]
            if template.prints_objects and isinstance(arguments, Arguments):
                yield _AS_PYTHON
            is_string = isinstance(arguments, str | Arguments)
            is_blank = message["content"] is not NO_WORDS and not message["content"].strip()
            if (dialect.string_arguments and not is_string) or (dialect.null_beside_calls and is_blank):
                yield _CALLS_RESPELT


def _unused_fields(template: Template, conversation: Dialogue, rendering: Rendering) -> Iterator[str]:
    """The messages' fields without which the text is the same. Reasoning is traced by itself."""
    keys = {
        key
        for message in conversation.messages
        for key in message.keys() - _KNOWN_FIELDS
        if is_worth_naming(key, value := message[key])
        and not (key in REASONING_FIELDS and isinstance(value, str | list | dict))
        and not (key == "type" and value in ("message", "text"))
    }
    for key in sorted(keys):
        if template.mentions(key):
            shown = unbracketed(rendering.conversation)
            without = [{name: message[name] for name in message if name != key} for message in shown.messages]
            if template.probe(without, *shown.tools) != rendering.text:
                continue
        yield unused(key)


def _holes(template: Template, version: Dialogue, text: str) -> list[tuple[int, int]]:
    """Where the bracketed parts of the messages lie in `text`."""
    parts = re.split("|".join(UNTRAINED), probe := template.render(version))
    brackets = re.findall("|".join(UNTRAINED), probe)
    if "".join(parts) != text or brackets != list(UNTRAINED) * (len(brackets) // 2):
        raise Refused("it rewrites a message of which a part is marked as not to be trained")

    edges = list(accumulate(map(len, parts[:-1])))
    return list(zip(edges[::2], edges[1::2], strict=True))


def _with_masked_prompts_bracketed(conversation: Dialogue) -> Dialogue:
    return conversation.with_messages(
        [
            {**message, "content": bracketed([(message["content"], False)])}
            if message["role"] != "assistant" and message.get("weight") == 0
            else message
            for message in conversation.messages
        ]
    )


def _with_masked_replies_as_holes(template: Template, rendering: Rendering) -> Rendering:
    conversation = unbracketed(rendering.conversation)
    unmasked = conversation.with_messages([{**message, "weight": 1} for message in conversation.messages])
    if not (masked := set(unmasked.replies) - set(conversation.replies)):
        return rendering
    replies = _replies(template, unmasked, rendering.text)
    holes = [(start, end) for message, start, end in replies if message in masked]
    return replace(rendering, holes=[*rendering.holes, *holes])
