"""The rules by which samestep's first release made examples. Nothing is trained by them.

A run of that release knows its data only by the fingerprint of its rows. Where today's rules give other
rows, only making those rows again tells a correction from a change to the data. So this may never change.
"""

from functools import cached_property

from samestep.data.chat.conversation import Dialogue, Dropped
from samestep.data.chat.rendering import Rendering, answered, require_each_reply
from samestep.data.chat.repairs import versions
from samestep.data.chat.replies import find_replies
from samestep.data.chat.template import ANSWER, MARK, MARKED_REPLY, QUESTION, WORD, Refused, Template


class ReleasedTemplate(Template):
    """A turn ends at its first token, and calls are given in one form only."""

    @cached_property
    def stop_tokens(self) -> list[str]:
        stops = [token for ending in reversed(self.endings) for token in self.tokens_in(ending)]
        stops = [token for token in stops if token == self.end_of_turn or token not in self.after_reasoning()]
        if self.end_of_turn and not any(token in self.after_call() for token in stops):
            stops += self.tokens_in(self.after_call())[-1:]
        return list(dict.fromkeys(stops))

    def _endings(self, last: str) -> list[str]:
        earlier = self._stretches(self.probe([QUESTION, MARKED_REPLY, QUESTION, ANSWER]).partition(MARK)[2])
        own = self._stretches(last)[:1] or [last.rstrip() or last]
        return [*(ending for ending in earlier[:1] if ending.lstrip() in self.tokens_in(ending)), *own]

    def _header_length(self, prompt: str) -> int:
        return len(prompt) - len(self.render(Dialogue([QUESTION])))

    def _finds_dialect_of_calls(self) -> bool:
        return False


def render_as_released(template: Template, conversation: Dialogue) -> Rendering:
    for version, _ in versions(template, answered(conversation)):
        try:
            text = template.render(version)
            rendering = Rendering(version, text, list(find_replies(template, version, text)), [])
            _require_whole(template, rendering)
        except Refused:
            continue
        return rendering
    raise Dropped("refused by the template")


def _require_whole(template: Template, rendering: Rendering) -> None:
    conversation, text = rendering.conversation, rendering.text
    require_each_reply(conversation, text, rendering.replies)

    written = {reply.message: text[reply.start : reply.end] for reply in rendering.replies}
    for index, message in enumerate(conversation.messages):
        calls, words = message.get("tool_calls", ()), message["content"].strip()
        if any(call["function"]["name"] not in written.get(index, text) for call in calls):
            raise Refused

        probed = conversation.with_message(index, {**message, "content": WORD})
        if index in written and calls and words:
            probe = template.render(probed)
            spans = find_replies(template, probed, probe)
            if not any(own == index and WORD in probe[start:end] for own, start, end in spans):
                raise Refused
        if words not in text and WORD not in template.render(probed):
            raise Refused
