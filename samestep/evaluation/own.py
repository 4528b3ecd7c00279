"""The caller's own evaluations, and the model as they see it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.config import Recipe
from samestep.config.evaluation import Sampling
from samestep.data.stream import Corpus
from samestep.errors import InputError
from samestep.inference.prompting import Prompter
from samestep.inference.sampling import Sampler
from samestep.model.scorer import Scorer, share_out


class EvalScorer:
    """The model that is being trained, under any layout. All processes must ask it the same things."""

    def __init__(self, scorer: Scorer, corpus: Corpus, recipe: Recipe, rows: int) -> None:
        self._scorer, self._corpus, self._recipe = scorer, corpus, recipe
        self._tokens_at_once = rows * recipe.data.seq_len
        self.tokenizer: Any = corpus.tokenizer.hf()  # as Transformers has it

    def logprobs(self, input_ids: Any) -> Tensor:
        """From ids [rows, n] to the log-probability of each after the first, [rows, n - 1], on the CPU."""
        ids, context = torch.as_tensor(input_ids).cpu().long(), self._scorer.context
        if ids.ndim != 2 or ids.shape[1] < 2 or (context and ids.shape[1] - 1 > context):
            most = f" to {context + 1}" if context else " or more"
            raise InputError(f"evals: logprobs takes [rows, n] with n from 2{most}, not {list(ids.shape)}.")

        def score(rows: Tensor) -> Tensor:
            return -self._scorer.token_losses(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())

        batches = ids.split(max(self._tokens_at_once // ids.shape[1], 1))
        return torch.cat(share_out(self._scorer, batches, score, "evals"))

    def generate(self, prompt: str, *, raw: bool = False, **sampling: Any) -> str:
        """The greedy continuation, or the reply under a chat template unless `raw`.

        `sampling` takes the keys of a recipe's `samples`, whose `max_new_tokens` is the default.
        """
        scorer, prompter = self._scorer, Prompter(self._corpus.tokenizer)
        defaults = {"max_new_tokens": self._recipe.samples.max_new_tokens}
        settings = Sampling.model_validate(defaults | {"greedy": set(sampling) <= set(defaults)} | sampling)

        def agree(token: int | None) -> int | None:
            scorer.check_stop()
            return scorer.gather(token)[0]

        stop_ids = {*self._corpus.stop_ids, *prompter.end_ids}
        sampler = Sampler(
            scorer.next_logits, scorer.context, self._corpus.tokenizer.vocab_size, stop_ids, agree
        )
        is_chat = prompter.has_template and not raw
        ids = (
            prompter.chat_ids([{"role": "user", "content": prompt}]) if is_chat else prompter.text_ids(prompt)
        )
        tokens = sampler.reply(ids, settings, torch.default_generator)
        return "".join((prompter.answer if is_chat else prompter.continuation)(ids, tokens))


Evals = Mapping[str, Callable[[EvalScorer], float]]


def own_scores(evals: Evals, scorer: Scorer, corpus: Corpus, recipe: Recipe, rows: int) -> dict[str, float]:
    scores = {}
    for name, function in evals.items():
        with torch.random.fork_rng(devices=[]):  # so that what it draws is the same on every process
            torch.default_generator.manual_seed(recipe.seed)
            found = function(EvalScorer(scorer, corpus, recipe, rows))
        try:
            scores[name] = float(found)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"evals[{name!r}] should return one number, not {found!r:.60}") from None
    return scores
