"""A conversation as the text that a template makes of it, with nothing lost on the way."""

from dataclasses import dataclass, replace
from itertools import pairwise

from samestep.data.chat.conversation import REASONING_FIELDS, Conversation
from samestep.data.chat.repairs import versions
from samestep.data.chat.replies import Reply, find_replies
from samestep.data.chat.template import WORD, Refused, Template

_CUT_AT_BLANK = "cut at a turn, before an empty reply"
_REASONING_LEFT_OUT = "had reasoning that the template leaves out"


class Dropped(Exception):
    """An example cannot be trained on. The message is the reason it is counted under."""


@dataclass(frozen=True)
class Rendering:
    conversation: Conversation  # as it was rendered, after any changes
    text: str
    replies: list[Reply]
    changes: list[str]  # the reasons it is counted under


def render(template: Template, conversation: Conversation) -> Rendering:
    """Raises `Dropped`."""
    whole = conversation
    conversation = _answered(whole)
    cuts = [] if conversation is whole else [_CUT_AT_BLANK]

    refusals = []
    for version, changes in versions(template, conversation):
        try:
            text = template.render(version)
            rendering = Rendering(version, text, list(find_replies(template, version, text)), cuts + changes)
            _require_whole(template, rendering)
        except Refused as error:
            refusals.append(str(error))
        else:
            return _with_reasoning_counted(rendering)
    raise Dropped(f"refused by the template ({refusals[0].rstrip('.')})")


def _answered(conversation: Conversation) -> Conversation:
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


def _with_reasoning_counted(rendering: Rendering) -> Rendering:
    """Templates leave it out on purpose, in earlier turns or in all, so this is no reason to refuse."""
    messages = rendering.conversation.messages
    thoughts = (message.get(key, "") for message in messages for key in REASONING_FIELDS)
    if all(str(thought).strip() in rendering.text for thought in thoughts):
        return rendering
    return replace(rendering, changes=[*rendering.changes, _REASONING_LEFT_OUT])


def _require_whole(template: Template, rendering: Rendering) -> None:
    """A template passes over what it does not know in silence."""
    conversation, text = rendering.conversation, rendering.text
    if len(rendering.replies) != len(conversation.replies):
        raise Refused("it leaves a reply out")
    if any(reply.end > following.start for reply, following in pairwise(rendering.replies)):
        raise Refused("it does not end each reply")
    if any(tool["function"]["name"] not in text for tool in conversation.tools):
        raise Refused("it leaves a tool out")

    written = {reply.message: text[reply.start : reply.end] for reply in rendering.replies}
    for index, message in enumerate(conversation.messages):
        if any(
            call["function"]["name"] not in written.get(index, text) for call in message.get("tool_calls", ())
        ):
            raise Refused("it leaves a tool call out")

        speaks_and_calls = index in written and "tool_calls" in message and message["content"].strip()
        if speaks_and_calls and not _trains_words(template, conversation, index):
            raise Refused("it does not put the words beside a tool call in the call's turn")

        # Text that is not there as it was may have been escaped or edited. One word survives that.
        is_quoted = message["content"].strip() in text
        if not is_quoted and WORD not in template.render(_probed(conversation, index)):
            raise Refused(f"it leaves a {message['role']} message out")


def _trains_words(template: Template, conversation: Conversation, index: int) -> bool:
    """Finding the words in the text proves nothing: they may lie beyond their turn, or in the question."""
    probed = _probed(conversation, index)
    text = template.render(probed)
    return any(
        reply.message == index and WORD in text[reply.start : reply.end]
        for reply in find_replies(template, probed, text)
    )


def _probed(conversation: Conversation, index: int) -> Conversation:
    return conversation.with_message(index, {**conversation.messages[index], "content": WORD})
