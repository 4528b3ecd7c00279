"""Generating with a whole model in one process, where a cache of keys and values can be kept."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from samestep.config.evaluation import Sampling
from samestep.console import warn
from samestep.inference.loading import Loaded
from samestep.inference.prompting import Prompter
from samestep.inference.sampling import Sampler
from samestep.model.attention import attention_for_any_length
from samestep.model.custom import is_custom


class Writer:
    """A loaded model, and how its tokens are drawn."""

    def __init__(self, loaded: Loaded, sampling: Sampling, generator: torch.Generator) -> None:
        self.prompter = Prompter(loaded.tokenizer)
        self._sampling = sampling
        self._generator = generator

        eos = loaded.model.generation_config.eos_token_id
        stop_ids = {*self.prompter.end_ids, *(eos if isinstance(eos, list) else [eos])}
        self._sampler = Sampler(
            _CachedLogits(loaded.model), loaded.scorer.context, loaded.tokenizer.vocab_size, stop_ids
        )

    def leaves_room(self, ids: list[int]) -> bool:
        context = self._sampler.context
        return not context or len(ids) + min(self._sampling.max_new_tokens, context // 2) <= context

    def continuation(self, ids: list[int]) -> Iterable[str]:
        return self.prompter.continuation(ids, self._tokens(ids))

    def answer(self, ids: list[int]) -> Iterable[str]:
        return self.prompter.answer(ids, self._tokens(ids))

    def _tokens(self, ids: list[int]) -> Iterable[int]:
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
