"""HellaSwag: which of four endings does a model find likeliest? Its records, and its two conventions."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from samestep.config.data import Source
from samestep.config.evaluation import Convention
from samestep.data.locking import make_once
from samestep.data.reading import Record, find_files, hub_records, read_records
from samestep.data.tokenizers import Tokenizer
from samestep.errors import InputError
from samestep.evaluation.endings import Question, ending_losses
from samestep.files import cache_folder, require_writable
from samestep.inference.prompting import Prompter
from samestep.model.scorer import Scorer

HUB_SOURCE = Source(hub="Rowan/hellaswag", split="validation")
ENDINGS = 4

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


@dataclass(frozen=True)
class Item:
    record: Record
    endings: tuple[str, ...]
    label: int

    def text(self, field: str) -> str:
        value = self.record.fields.get(field)
        if value is None and field == "ctx_b" and field in self.record.fields:
            return ""  # WikiHow items have none, and tables store that as null
        if not isinstance(value, str):
            raise InputError(
                f"{self.record.where}: no text in `{field}`. HellaSwag's nanogpt convention needs `ctx`; "
                "the harness's needs `activity_label`, `ctx_a` and `ctx_b`."
            )
        # In a CSV file, that is the space typed after a comma. It would change the tokens.
        return value.lstrip(" ") if self.record.all_text else value


def read_items(path: str | None = None, limit: int | None = None) -> list[Item]:
    """The first `limit` items of a file, folder or glob; with no path, of the Hub's validation set."""
    files = [_downloaded()] if path is None else find_files(path)
    records = (record for file in files for record in read_records(file))

    if items := [_item(record) for record in islice(records, limit)]:
        return items
    raise InputError(f"{path or files[0]}: holds no HellaSwag items. Give a file with one record an item.")


def _downloaded() -> Path:
    """The Hub's records as a file, fetched by one process, once, so that a run resumes with no network."""
    path = cache_folder() / "hellaswag" / "validation.jsonl"
    if not path.is_file():
        require_writable(path.parent, "SAMESTEP_CACHE")
        make_once(path, _download)
    return path


def _download(path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record.fields) + "\n" for record in hub_records(HUB_SOURCE))


def _item(record: Record) -> Item:
    endings = record.fields.get("endings")
    if isinstance(endings, str):
        endings = list(_listed_in(endings))
    if not isinstance(endings, list) or [type(ending) for ending in endings] != [str] * ENDINGS:
        raise InputError(
            f"{record.where}: not a HellaSwag item: `endings` should list {ENDINGS} texts, "
            f"but is {record.fields.get('endings')!r:.80}."
        )

    label = record.fields.get("label")
    if label is None or not str(label).strip():
        raise InputError(
            f"{record.where}: the item has no label, as in HellaSwag's test split, so it cannot be scored. "
            "Use the validation split."
        )
    digit = str(label).strip().removesuffix(".0")  # as pandas writes a column that once had a gap
    if digit not in map(str, range(ENDINGS)):
        raise InputError(f"{record.where}: `label` should be 0 to {ENDINGS - 1}, but is {label!r:.80}.")
    return Item(record, tuple(endings), int(digit))


def _listed_in(cell: str) -> Iterator[Any]:
    """The texts in a CSV cell: a JSON list, a Python one, or NumPy's, which has no commas."""
    try:
        parsed = json.loads(cell)
        yield from parsed if isinstance(parsed, list) else ()
    except (ValueError, RecursionError):
        try:
            yield from [ast.literal_eval(quoted) for quoted in _QUOTED.findall(cell)]
        except (ValueError, SyntaxError):
            return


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
