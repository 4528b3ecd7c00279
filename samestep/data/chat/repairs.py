"""Changes that let a template render a conversation which it would otherwise refuse, or show only in part.

A repair returns the conversation as it was where it does not apply.
"""

from collections.abc import Callable, Iterator
from itertools import combinations, dropwhile

from samestep.data.chat.conversation import Dialogue, Message, as_json, paragraphs
from samestep.data.chat.template import Template

Repair = Callable[[Dialogue], Dialogue]


def _tools_as_text(conversation: Dialogue) -> Dialogue:
    if not conversation.tools:
        return conversation
    listing = "\n".join(["<tools>", *map(as_json, conversation.tools), "</tools>"])
    first, *rest = conversation.messages
    if first["role"] == "system":
        return Dialogue([{**first, "content": paragraphs(first["content"], listing)}, *rest])
    return Dialogue([{"role": "system", "content": listing}, first, *rest])


def _calls_as_text(conversation: Dialogue) -> Dialogue:
    """In the tags of Hermes and Qwen, which serving frameworks can parse."""
    messages: list[Message] = []
    previous = None
    for message in conversation.messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            earlier = f"{messages.pop()['content']}\n" if previous == "tool" else ""
            messages.append({"role": "user", "content": earlier + result})
        elif "tool_calls" in message:
            calls = [
                f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]
            ]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            messages.append({**rest, "content": "\n".join(filter(None, [message["content"], *calls]))})
        else:
            messages.append(message)
        previous = message["role"]
    return conversation.with_messages(messages)


def _system_as_user(conversation: Dialogue) -> Dialogue:
    messages: list[Message] = []
    previous = None
    for message in conversation.messages:
        role = message["role"]
        if role not in ("system", "user"):
            messages.append(message)
        elif previous in ("system", "user") and "system" in (previous, role):
            messages[-1] = {
                "role": "user",
                "content": paragraphs(messages[-1]["content"], message["content"]),
            }
        else:
            messages.append({**message, "role": "user"})
        previous = role
    return conversation.with_messages(messages)


def _turns_joined(conversation: Dialogue) -> Dialogue:
    messages: list[Message] = []
    for message in conversation.messages:
        # Only messages that differ in nothing but their words: a call, a name or a weight would be lost.
        alike = messages and {**messages[-1], "content": ""} == {**message, "content": ""}
        if alike and "tool_calls" not in message:
            message = {**message, "content": paragraphs(messages.pop()["content"], message["content"])}
        messages.append(message)
    return conversation.with_messages(messages)


def _opening_removed(conversation: Dialogue) -> Dialogue:
    system = [message for message in conversation.messages[:1] if message["role"] == "system"]
    rest = list(
        dropwhile(lambda message: message["role"] == "assistant", conversation.messages[len(system) :])
    )
    shorter = conversation.with_messages(system + rest)
    return shorter if shorter.replies else conversation


# In the order they are applied in, each with how it is counted.
REPAIRS: dict[Repair, str] = {
    _tools_as_text: "had tools that the template does not show, now listed in the system prompt",
    _calls_as_text: "had tool calls or results that the template does not show, now written as text",
    _system_as_user: "had a system prompt that the template does not take, now in the user's turn",
    _turns_joined: "had one speaker twice in a row, which the template does not take, now joined",
    _opening_removed: "opened with a reply, which the template does not take, now removed",
}


def versions(template: Template, conversation: Dialogue) -> Iterator[tuple[Dialogue, list[str]]]:
    """Forms of a conversation to try, least changed first, each with the reasons for its changes."""
    known: dict[Repair, bool] = {
        _tools_as_text: template.knows_tools,
        _calls_as_text: template.knows_calls,
        _system_as_user: template.knows_system,
    }
    optional = [repair for repair in REPAIRS if known.get(repair, True)]

    tried = []
    for count in range(len(optional) + 1):
        for chosen in combinations(optional, count):
            version, reasons = conversation, list[str]()
            for repair, reason in REPAIRS.items():
                if (repair in chosen or repair not in optional) and (repaired := repair(version)) != version:
                    version, reasons = repaired, [*reasons, reason]
            if version not in tried:
                tried.append(version)
                yield version, reasons
