"""A tokenizer's chat template, and what it does with a reply, learnt by rendering small probes."""

import re
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from samestep.data.chat.conversation import Arguments, Dialogue, Message, as_json
from samestep.errors import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Private-use characters: no template writes them, and no filter changes them.
MARK = "\ue000\uf8ff\ue001"
MARKED_REPLY = {"role": "assistant", "content": MARK}
# To ask only whether a text is shown. Unlike the mark, it survives being escaped as JSON.
WORD = "zq7probe7qz"

QUESTION = {"role": "user", "content": "Question"}
ANSWER = {"role": "assistant", "content": "Answer"}


class Refused(Exception):
    """The template cannot render a conversation."""


class Dialect(NamedTuple):
    """Where a template wants messages otherwise than in Transformers' usual form."""

    text_parts: bool = False  # as [{"type": "text", "text": ...}]
    string_arguments: bool = False
    null_beside_calls: bool = False

    def spelt(self, message: Message) -> Message:
        calls = message.get("tool_calls")
        if calls and self.string_arguments:
            message = {**message, "tool_calls": [_with_string_arguments(call) for call in calls]}
        if calls and self.null_beside_calls and not message["content"].strip():
            return {**message, "content": None}
        if self.text_parts:
            return {**message, "content": [{"type": "text", "text": message["content"]}]}
        return message


class Template:
    """The template is never edited, so it needs no generation markers."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        """Raises `Refused` if the template cannot render one question and its reply."""
        self.tokenizer = tokenizer
        named = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        self._tokens = [token for token in named if token.strip()]
        self._words = set(re.findall(r"\w+", as_json(tokenizer.chat_template)))

        self.dialect = Dialect()
        if MARK not in self.probe([QUESTION, MARKED_REPLY]):
            self.dialect = Dialect(text_parts=True)
        if MARK not in self.probe([QUESTION, MARKED_REPLY]):
            self.dialect = Dialect()
        before, found, after = self.render(Dialogue([QUESTION, MARKED_REPLY])).partition(MARK)
        if not found:
            raise Refused("it leaves the reply out")

        # What follows the words, through the end of the turn: the last reply's comes last.
        self.endings = self._endings(after)
        self.end_of_turn = max(self.tokens_in(self.endings[-1]), key=self.endings[-1].rindex, default=None)

        # What opens a reply's turn, and what the model has to write before its words, as Llama 2's space.
        prompt = self.render(Dialogue([QUESTION]), generation_prompt=True)
        self.header = self._header(prompt, after)
        self.header_length = self._header_length(prompt)
        self.lead_in = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if self.lead_in.strip() and not self.header_length:
            self.lead_in = ""  # there is no generation prompt, so this is the turn's header

        self.knows_calls = self._shows_calls() or self._finds_dialect_of_calls()

    def render(self, conversation: Dialogue, *, generation_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [self.dialect.spelt(message) for message in conversation.messages],
                tools=conversation.tools or None,
                add_generation_prompt=generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise Refused(first_line(error)) from None

    def probe(self, messages: list[Message], *tools: dict[str, Any], prompt: bool = False) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self.render(Dialogue(messages, list(tools)), generation_prompt=prompt)
        except Refused:
            return ""

    def tokens_in(self, text: str) -> list[str]:
        """The tokenizer's added tokens that a text spells, in order, each once."""
        found = [token for token in self._tokens if token in text]
        return sorted(found, key=lambda token: (text.index(token), -len(token)))

    def mentions(self, field: str) -> bool:
        return field in self._words

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that end a turn. Some templates end a tool call with one of its own."""
        found = ((ending, self.tokens_in(ending)) for ending in reversed(self.endings))
        stops = [max(tokens, key=ending.rindex) for ending, tokens in found if tokens]

        # One that also closes the reasoning would stop a reply before its answer.
        stops = [token for token in stops if token == self.end_of_turn or token not in self.after_reasoning()]

        after_call = self.after_call().removesuffix(self.header)
        if self.end_of_turn and not any(token in after_call for token in stops):
            stops += self.tokens_in(after_call)[-1:]
        return list(dict.fromkeys(stops))

    @cached_property
    def own_tokens(self) -> list[str]:
        """The added tokens that it writes around turns, calls and their results."""
        system = {"role": "system", "content": WORD}
        texts = [
            self.probe([*opening, QUESTION, ANSWER, QUESTION], prompt=True) for opening in ([], [system])
        ]
        return self.tokens_in("".join([*texts, *self.endings, *self._exchange_with_tool()]))

    @cached_property
    def knows_system(self) -> bool:
        return WORD in self.probe([{"role": "system", "content": WORD}, QUESTION, ANSWER])

    @cached_property
    def knows_tools(self) -> bool:
        return WORD in self.probe([QUESTION, ANSWER], _tool(WORD))

    @cached_property
    def prints_objects(self) -> bool:
        """Whether it writes a call's arguments as Python would, which is not JSON."""
        return str({"value": WORD}) in self.probe([QUESTION, _calling(WORD)], _tool("f"))

    def after_reasoning(self) -> str:
        """What parts a reply's reasoning from its words."""
        reasoned = {**MARKED_REPLY, "reasoning_content": WORD, "thinking": WORD}
        return self.probe([QUESTION, reasoned]).partition(WORD)[2].partition(MARK)[0]

    def after_call(self) -> str:
        """What follows the arguments of a call that ends a conversation."""
        return self.probe([QUESTION, _calling(WORD)], _tool("f")).partition(WORD)[2]

    def _endings(self, last: str) -> list[str]:
        """What ends an earlier reply, where that is known, and what ends the last. `last` is all after it.

        A turn may close with several tokens. They are those that follow its words whatever comes next, up
        to any that opens a turn.
        """
        opening, _, rest = self.probe([{**QUESTION, "content": WORD}, MARKED_REPLY] * 2).partition(WORD)
        after_question, _, rest = rest.partition(MARK)
        ours, theirs = self._stretches(last), self._stretches(rest.partition(WORD)[0])
        closer = next(iter(self.tokens_in(after_question)), MARK)  # of the user's turn
        openers = self._openers(opening, closer)

        count = 0
        for own, other in zip(ours, theirs, strict=False):
            if count and (own.endswith(openers) or other.endswith(openers)):
                break
            if own != other:  # some end the last reply with one token, and earlier ones with another
                count += other.strip() == closer
                break
            count += 1

        endings = ["".join(ours[: count or 1]) or last.rstrip() or last]
        if count or (theirs and theirs[0].strip() in self._tokens):
            endings.insert(0, "".join(theirs[: count or 1]))
        return endings

    def _openers(self, opening: str, closer: str) -> tuple[str, ...]:
        """Of the tokens before the first question, those that start the text or the question's turn."""
        first = takewhile(lambda stretch: stretch.strip() in self._tokens, self._stretches(opening))
        found = {*map(str.strip, first), *self.tokens_in(opening.rpartition(closer)[2])}
        return tuple(found - {self.tokenizer.eos_token})

    def _stretches(self, text: str) -> list[str]:
        """A text in parts that each end on a token, without what follows the last."""
        parts = []
        while tokens := self.tokens_in(text):
            before, token, text = text.partition(tokens[0])
            parts.append(before + token)
        return parts

    def _header(self, prompt: str, last: str) -> str:
        """The generation prompt alone. Some templates write it whether or not they are asked to."""
        bare = self.render(Dialogue([QUESTION]))
        if prompt != bare:
            return prompt[shared_length(prompt, bare) :]
        rest = last.removeprefix(self.endings[-1])
        return rest if rest.strip() and prompt.endswith(rest) else ""

    def _header_length(self, prompt: str) -> int:
        return len(self.header)

    def _exchange_with_tool(self) -> list[str]:
        """The rendering of a call and its result, split at the argument and the result."""
        result = {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": WORD}
        return self.probe([QUESTION, _calling(WORD), result, ANSWER], _tool("f")).split(WORD)

    def _shows_calls(self) -> bool:
        return len(self._exchange_with_tool()) > 2

    def _finds_dialect_of_calls(self) -> bool:
        """Take up the first in which the template shows a call, ends its turn, and shows the result."""
        usual = self.dialect
        for string, null in [(True, False), (False, True), (True, True)]:
            self.dialect = usual._replace(string_arguments=string, null_beside_calls=null)
            parts, closers = self._exchange_with_tool(), self.tokens_in("".join(self.endings))
            if len(parts) > 2 and (not closers or self._ends_calls(parts[1], closers)):
                return True
        self.dialect = usual
        return False

    def _ends_calls(self, before_result: str, closers: list[str]) -> bool:
        """With the token that ends words, or with one of their own that no second call comes after."""
        call = _calling(WORD)
        twice = self.probe([QUESTION, {**call, "tool_calls": call["tool_calls"] * 2}], _tool("f"))
        between = "".join(twice.split(WORD)[1:-1])
        last = self.tokens_in(self.after_call().removesuffix(self.header))[-1:]
        own = [token for token in last if token not in between]
        return any(token in before_result for token in [*closers, *own])


def shared_length(first: str, second: str) -> int:
    """Of the opening that two texts have in common."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first.startswith(second[low:middle], low) else (low, middle - 1)
    return low


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, Arguments):
        arguments = arguments.as_spelt
    text = arguments if isinstance(arguments, str) else as_json(arguments)
    return {**call, "function": {**call["function"], "arguments": text}}


def _tool(name: str) -> dict[str, Any]:
    properties = {"value": {"type": "string", "description": "A value."}}
    parameters = {"type": "object", "properties": properties, "required": ["value"]}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


def _calling(value: str) -> Message:
    # Mistral's template insists on an id of nine characters.
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"value": value}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
