"""From conversations to examples: ids, and which of them are trained."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from samestep.data.chat.conversation import Conversation
from samestep.data.chat.rendering import Dropped, Rendering, render
from samestep.data.chat.template import Template
from samestep.data.fingerprints import fingerprint_of

_CUT_TO_FIT = "cut at a turn, to fit data.seq_len"
_TOO_LONG = "the first reply ends beyond data.seq_len"
_SPELLS_TOKEN = "had text that spells a special token, which becomes that token"
_UNKNOWN_TOKEN = "had characters that the tokenizer lacks, which become its unknown token"

_Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class Example:
    ids: NDArray[np.uint32]
    trained: NDArray[np.bool_]  # whether each token is a target; the first never is
    changes: list[str]


class Encoder:
    def __init__(self, template: Template, seq_len: int, *, train_on_prompts: bool) -> None:
        self._template = template
        self._tokenizer = tokenizer = template.tokenizer
        self._seq_len = seq_len
        self._train_on_prompts = train_on_prompts

        definition = tokenizer.backend_tokenizer.to_str()
        self.fingerprint = fingerprint_of(
            definition, tokenizer.chat_template, tokenizer.special_tokens_map, seq_len, train_on_prompts
        )

        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        specials = {*added, *tokenizer.all_special_tokens, *template.stop_tokens}
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        # GPT-2 calls its end-of-text token unknown too, but knows every character.
        is_distinct = tokenizer.unk_token_id not in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        self._unknown = tokenizer.unk_token_id if is_distinct else None

    def encode(self, conversations: Sequence[Conversation]) -> list[Example | Dropped]:
        """Each conversation's example, or why it has none. The tokenizer spreads a batch over the cores."""
        outcomes = [self._rendered(conversation) for conversation in conversations]
        tokens = iter(self._tokenized([outcome for outcome in outcomes if isinstance(outcome, Rendering)]))
        return [
            self._fitted(outcome, *next(tokens)) if isinstance(outcome, Rendering) else outcome
            for outcome in outcomes
        ]

    def _rendered(self, conversation: Conversation) -> Rendering | Dropped:
        try:
            return render(self._template, conversation)
        except Dropped as dropped:
            return dropped

    def _fitted(self, rendering: Rendering, ids: list[int], spans: _Spans) -> Example | Dropped:
        """The example, cut after the last reply that fits a row."""
        changes = rendering.changes
        while len(ids) > self._seq_len:
            last = len(rendering.conversation.messages) - 1
            fitting = [
                reply.message
                for reply, (_, end) in zip(rendering.replies, spans, strict=True)
                if end <= self._seq_len and reply.message < last
            ]
            if not fitting:
                return Dropped(_TOO_LONG)

            # Rendered afresh, since a template may treat the last turn differently.
            shorter = self._rendered(rendering.conversation.through(fitting[-1]))
            if isinstance(shorter, Dropped):
                return shorter
            rendering, changes = shorter, [*changes, *shorter.changes, _CUT_TO_FIT]
            [(ids, spans)] = self._tokenized([rendering])

        trained = np.full(len(ids), self._train_on_prompts)
        for start, end in spans:
            trained[start:end] = True
        trained[:1] = False
        if not trained.any():
            return Dropped("empty reply")

        if any(map(self._special.search, rendering.conversation.texts)):
            changes = [*changes, _SPELLS_TOKEN]
        elif self._unknown is not None and self._unknown in ids:
            changes = [*changes, _UNKNOWN_TOKEN]
        return Example(np.array(ids, np.uint32), trained, list(dict.fromkeys(changes)))

    def _tokenized(self, renderings: Sequence[Rendering]) -> list[tuple[list[int], _Spans]]:
        """Each whole text's ids, as `apply_chat_template` gives them, and the tokens of each reply."""
        if not renderings:
            return []

        batch = self._tokenizer(
            [rendering.text for rendering in renderings],
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        return [
            (ids, _overlapping(offsets, rendering))
            for rendering, ids, offsets in zip(
                renderings, batch["input_ids"], batch["offset_mapping"], strict=True
            )
        ]


def _overlapping(offsets: _Spans, rendering: Rendering) -> _Spans:
    """The tokens that hold any part of each reply."""
    return [
        (
            bisect_right(offsets, reply.start, key=lambda offset: offset[1]),
            bisect_left(offsets, reply.end, key=lambda offset: offset[0]),
        )
        for reply in rendering.replies
    ]
