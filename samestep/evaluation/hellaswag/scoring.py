"""HellaSwag's two conventions, and the accuracies they give."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from samestep.config.evaluation import Convention
from samestep.data.tokenizers import Tokenizer
from samestep.errors import InputError
from samestep.evaluation.endings import Question, ending_losses
from samestep.evaluation.hellaswag.items import Item
from samestep.inference.prompting import Prompter
from samestep.model.scorer import Scorer


@dataclass(frozen=True)
class HellaSwagScores:
    """Shares of the items answered rightly, with standard errors. None for a convention not scored."""

    items: int
    acc: float | None = None
    acc_stderr: float | None = None
    acc_norm: float | None = None
    acc_norm_stderr: float | None = None
    harness_acc: float | None = None
    harness_acc_stderr: float | None = None
    harness_acc_norm: float | None = None
    harness_acc_norm_stderr: float | None = None

    def as_dict(self) -> dict[str, float]:
        """The scores that were taken, by name."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class _Posed:
    """An item as one convention puts it to a model."""

    question: Question
    lengths: list[int]  # of the endings, to divide their losses by for `acc_norm`


Encode = Callable[[str, Sequence[str]], Question]


def _as_nanogpt(item: Item, encode: Encode) -> _Posed:
    question = encode(item.text("ctx"), [f" {ending}" for ending in item.endings])
    return _Posed(question, [len(ending) for ending in question.endings])


def _as_harness(item: Item, encode: Encode) -> _Posed:
    text = _untagged(f"{item.text('activity_label')}: {item.text('ctx_a')} {item.text('ctx_b').capitalize()}")
    endings = [_untagged(ending) for ending in item.endings]

    context = text.rstrip()  # the harness scores a context's last spaces as part of the ending
    question = encode(context, [f"{text[len(context) :]} {ending}" for ending in endings])
    return _Posed(question, [len(ending) for ending in endings])


def _untagged(text: str) -> str:
    """Without WikiHow's bracketed tags, to the space as lm-evaluation-harness removes them."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


# By name: the prefix of its scores, and how it poses an item.
_CONVENTIONS = {"nanogpt": ("", _as_nanogpt), "harness": ("harness_", _as_harness)}


class HellaSwag:
    """Items, tokenized once and ready to score."""

    def __init__(self, items: Sequence[Item], tokenizer: Tokenizer, convention: Convention = "both") -> None:
        self._tokenizer = tokenizer
        self._start_ids = Prompter(tokenizer).start_ids
        self._labels = np.array([item.label for item in items])
        self._posed = {
            prefix: [self._pose(item, pose) for item in items]
            for name, (prefix, pose) in _CONVENTIONS.items()
            if convention in (name, "both")
        }

    def scores(self, scorer: Scorer, batch_tokens: int) -> HellaSwagScores:
        count = len(self._labels)
        scores = {}
        for prefix, posed in self._posed.items():
            losses = ending_losses(scorer, [item.question for item in posed], batch_tokens, "HellaSwag")
            lengths = np.array([item.lengths for item in posed])
            normed = np.divide(losses, lengths, out=np.full_like(losses, np.inf), where=lengths > 0)

            for name, costs in [("acc", losses), ("acc_norm", normed)]:
                # argmin takes a NaN for the least, which would give a broken model the score of chance.
                right = (costs.argmin(axis=1) == self._labels) & ~np.isnan(costs).any(axis=1)
                share = float(right.mean())
                scores[prefix + name] = share
                scores[f"{prefix}{name}_stderr"] = math.sqrt(share * (1 - share) / max(count - 1, 1))
        return HellaSwagScores(count, **scores)

    def _pose(self, item: Item, pose: Callable[[Item, Encode], _Posed]) -> _Posed:
        def encode(context: str, endings: Sequence[str]) -> Question:
            try:
                ids = list(self._tokenizer.encode(context))
                encoded = [self._ending_ids(context, ids, ending) for ending in endings]
            except InputError as error:
                raise InputError(
                    f"{item.record.where}: HellaSwag needs a tokenizer that can spell every item, such as "
                    f"gpt2 or bytes: {error}"
                ) from None
            if not ids:
                raise InputError(f"{item.record.where}: the context is empty. Remove the item.")
            return Question(self._start_ids + ids, encoded)

        return pose(item, encode)

    def _ending_ids(self, context: str, context_ids: list[int], ending: str) -> list[int]:
        """Encoded after its context, because SentencePiece gives a text of its own one more space."""
        whole = list(self._tokenizer.encode(context + ending))
        if whole[: len(context_ids)] == context_ids:
            return whole[len(context_ids) :]
        return list(self._tokenizer.encode(ending))
