"""A tokenizer's chat template, and what it does with a reply, learnt by rendering small probes."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from samestep.data.chat.conversation import Conversation, Message
from samestep.errors import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Private-use characters: no template writes them, and no filter changes them.
MARK = "\ue000\uf8ff\ue001"
MARKED_REPLY = {"role": "assistant", "content": MARK}
# To ask only whether a text is shown. Unlike the mark, it survives being escaped as JSON.
WORD = "zq7probe7qz"

_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}


class Refused(Exception):
    """The template cannot render a conversation."""


class Template:
    """The template is never edited, so it needs no generation markers."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        """Raises `Refused` if the template cannot render one question and its reply."""
        self.tokenizer = tokenizer
        named = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        self._tokens = [token for token in named if token.strip()]

        before, found, after = self.render(Conversation([_QUESTION, MARKED_REPLY])).partition(MARK)
        if not found:
            raise Refused("it leaves the reply out")

        # What the model has to write between the generation prompt and its words, such as Llama 2's space.
        prompt = self.render(Conversation([_QUESTION]), generation_prompt=True)
        self.header_length = len(prompt) - len(self.render(Conversation([_QUESTION])))
        self.lead_in = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if self.lead_in.strip() and not self.header_length:
            self.lead_in = ""  # there is no generation prompt, so this is the turn's header

        # What follows the words, through the end-of-turn token.
        self.end_of_turn = next(iter(self._tokens_in(after)), None)
        if self.end_of_turn:
            self.endings = [after[: after.index(self.end_of_turn) + len(self.end_of_turn)]]
        else:
            self.endings = [after.rstrip() or after]

        # Some templates end the last reply with one token, and earlier ones with another.
        after = self._probe([_QUESTION, MARKED_REPLY, _QUESTION, _ANSWER], []).partition(MARK)[2]
        for token in self._tokens_in(after)[:1]:
            if after.lstrip().startswith(token):
                self.endings.insert(0, after[: after.index(token) + len(token)])

    def render(self, conversation: Conversation, *, generation_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                conversation.messages,
                tools=conversation.tools or None,
                add_generation_prompt=generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise Refused(first_line(error)) from None

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that end a reply. Some templates end a tool call with one of its own."""
        stops = [token for ending in reversed(self.endings) for token in self._tokens_in(ending)]

        # One that also closes the reasoning would stop a reply before its answer.
        reasoned = {**MARKED_REPLY, "reasoning_content": WORD, "thinking": WORD}
        within = self._probe([_QUESTION, reasoned], []).partition(WORD)[2].partition(MARK)[0]
        stops = [token for token in stops if token == self.end_of_turn or token not in within]

        after_call = self._probe([_QUESTION, _calling(WORD)], [_tool("f")]).partition(WORD)[2]
        if self.end_of_turn and not any(token in after_call for token in stops):
            stops += self._tokens_in(after_call)[-1:]
        return list(dict.fromkeys(stops))

    @cached_property
    def knows_system(self) -> bool:
        return WORD in self._probe([{"role": "system", "content": WORD}, _QUESTION, _ANSWER], [])

    @cached_property
    def knows_tools(self) -> bool:
        return WORD in self._probe([_QUESTION, _ANSWER], [_tool(WORD)])

    @cached_property
    def knows_calls(self) -> bool:
        """Whether it shows both a call and its result."""
        result = {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": WORD}
        return self._probe([_QUESTION, _calling(WORD), result, _ANSWER], [_tool("f")]).count(WORD) >= 2

    def _probe(self, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        try:
            return self.render(Conversation(messages, tools))
        except Refused:
            return ""

    def _tokens_in(self, text: str) -> list[str]:
        found = [token for token in self._tokens if token in text]
        return sorted(found, key=lambda token: (text.index(token), -len(token)))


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
