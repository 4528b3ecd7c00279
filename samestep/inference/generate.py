"""Streaming text from a finished model: one reply, or a conversation."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypedDict, Unpack

import torch
from pydantic import ValidationError
from torch import Tensor
from transformers import PreTrainedModel

from samestep.config.evaluation import STREAMED, Sampling
from samestep.console import warn
from samestep.data.chat.conversation import Message
from samestep.errors import InputError, suggestion
from samestep.files import PathLike
from samestep.inference.loading import LoadedModel, Precision, load
from samestep.inference.prompting import Prompter
from samestep.inference.sampling import Sampler
from samestep.model.attention import attention_for_any_length
from samestep.model.custom import is_custom

OnText = Callable[[str], object]


class SamplingOptions(TypedDict, total=False):
    """The keys of a recipe's `samples`, with the same defaults but for `max_new_tokens`, which is 256."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    greedy: bool


class TextGenerator:
    """A loaded model, and how its tokens are drawn."""

    def __init__(
        self,
        loaded: LoadedModel,
        sampling: Sampling,
        generator: torch.Generator,
        stop_ids: Iterable[int] = (),
    ) -> None:
        self.prompter = Prompter(loaded.tokenizer)
        self._sampling = sampling
        self._generator = generator

        stop_ids = {*stop_ids, *self.prompter.end_ids, *loaded.stop_ids}
        self._sampler = Sampler(
            _CachedLogits(loaded.model), loaded.scorer.context, loaded.tokenizer.vocab_size, stop_ids
        )

    def leaves_room(self, ids: list[int]) -> bool:
        context = self._sampler.context
        return not context or len(ids) + min(self._sampling.max_new_tokens, context // 2) <= context

    def continuation(self, ids: list[int]) -> Iterable[str]:
        return self.prompter.continuation(ids, self.tokens(ids))

    def answer(self, ids: list[int]) -> Iterable[str]:
        return self.prompter.answer(ids, self.tokens(ids))

    def tokens(self, ids: list[int]) -> Iterable[int]:
        if (context := self._sampler.context) and len(ids) > context:
            warn(f"the prompt has {len(ids):,} tokens, of which the model sees the last {context:,}.")
        return self._sampler.reply(ids, self._sampling, self._generator)


class _CachedLogits:
    """The logits after some ids. When they are the last call's and one more, only that one is run.

    A window that has slid is run whole: its keys and values were computed at other positions.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        # A class from outside Transformers is held as in training, with its vectors in fp32.
        self._dtype = model.get_input_embeddings().weight.dtype
        self._is_mixed = is_custom(model) and self._dtype != torch.float32

        accepted = inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        # Newer releases of Transformers rename `past_key_values`.
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"
        self._seen = torch.empty(1, 0, dtype=torch.int64)
        self._cache: Any = None

    @torch.inference_mode()
    @attention_for_any_length()
    def __call__(self, ids: Tensor) -> Tensor:
        # Taken out first: the model extends a cache in place, and may be interrupted half way.
        cache, self._cache = self._cache, None
        if cache is not None and torch.equal(ids[:, :-1], self._seen):
            new, options = ids[:, -1:], self._options | {self._cache_name: cache}
        else:
            new, options = ids, self._options

        with torch.autocast(self._model.device.type, self._dtype, enabled=self._is_mixed):
            output = self._model(input_ids=new.to(self._model.device), use_cache=True, **options)
        self._seen, self._cache = ids, getattr(output, self._cache_name, None)
        return output.logits[:, -1].float().cpu()


def generate(
    model: PathLike,
    prompt: str = "",
    *,
    raw: bool = False,
    system: str | None = None,
    on_text: OnText | None = None,
    echo: bool = False,
    seed: int = 0,
    tokenizer: str | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    trust_remote_code: bool = False,
    **sampling: Unpack[SamplingOptions],
) -> str:
    """The reply of a Hub model, a model folder or a run to `prompt`. `on_text` gets each piece as it comes.

    A model with a chat template answers the prompt, after any `system` message. One without, or any model if
    `raw`, continues it; `echo` then puts the prompt before its continuation. `trust_remote_code` lets the
    model's own code run.
    """
    settings, generator = _settings(sampling), _generator(seed)
    loaded = load(
        model, tokenizer=tokenizer, device=device, precision=precision, trust_remote_code=trust_remote_code
    )
    writer = TextGenerator(loaded, settings, generator)
    if writer.prompter.has_template and not raw:
        return Conversation(writer, system).reply(prompt, on_text=on_text)

    if system is not None:
        raise InputError("system: only a chat template has a place for it. Make it part of the prompt.")
    ids = writer.prompter.text_ids(prompt)
    return _joined([prompt] if echo else [], on_text) + _joined(writer.continuation(ids), on_text)


def chat(
    model: PathLike,
    *,
    system: str | None = None,
    seed: int = 0,
    tokenizer: str | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    trust_remote_code: bool = False,
    **sampling: Unpack[SamplingOptions],
) -> "Conversation":
    """Open a conversation with a Hub model, a model folder or a run that has a chat template."""
    settings, generator = _settings(sampling), _generator(seed)
    loaded = load(
        model, tokenizer=tokenizer, device=device, precision=precision, trust_remote_code=trust_remote_code
    )
    writer = TextGenerator(loaded, settings, generator)
    if not writer.prompter.has_template:
        raise InputError(
            f"{model}: has no chat template, so it cannot hold a conversation. `samestep generate` continues "
            "text with it, and a recipe with data.kind=chat tunes it to answer."
        )
    return Conversation(writer, system)


class Conversation:
    """A chat and its history. Open one with `chat`."""

    def __init__(self, writer: TextGenerator, system: str | None) -> None:
        self._writer = writer
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []

    @property
    def messages(self) -> list[dict[str, str]]:
        """Everything said so far, as `role` and `content`."""
        return [dict(message) for message in self._opening + self._turns]

    def reply(self, message: str, *, on_text: OnText | None = None) -> str:
        """Answer `message`. `on_text` gets each piece as it comes. An interrupted turn is not remembered."""
        turns = [*self._turns, {"role": "user", "content": message}]
        answer = _joined(self._writer.answer(self._fitting(turns)), on_text)
        self._turns = [*turns, {"role": "assistant", "content": answer}]
        return answer

    def clear(self) -> None:
        """Forget all but the system message."""
        self._turns = []

    def _fitting(self, turns: list[Message]) -> list[int]:
        """The system message and as many of the latest exchanges as leave room for a reply."""
        ids = self._writer.prompter.chat_ids(self._opening + turns[-1:])
        for first in range(len(turns) - 3, -1, -2):
            longer = self._writer.prompter.chat_ids(self._opening + turns[first:])
            if not self._writer.leaves_room(longer):
                break
            ids = longer
        return ids


def _settings(options: SamplingOptions) -> Sampling:
    try:
        return Sampling.model_validate(STREAMED.model_dump() | dict(options))
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if name not in Sampling.model_fields:
            raise InputError(f"{name}: unknown option.{suggestion(name, Sampling.model_fields)}") from None
        raise InputError(
            f"{name}: {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}."
        ) from None


def _generator(seed: int) -> torch.Generator:
    if not 0 <= seed < 2**64:
        raise InputError(f"seed: should be from 0 to 2**64 - 1, not {seed}.")
    return torch.Generator().manual_seed(seed)


def _joined(pieces: Iterable[str], on_text: OnText | None) -> str:
    text = ""
    for piece in pieces:
        if on_text:
            on_text(piece)
        text += piece
    return text
