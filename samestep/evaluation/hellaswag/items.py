"""Reading and checking HellaSwag's records."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from samestep.config.data import Source
from samestep.data.locking import locked
from samestep.data.reading import Record, find_files, hub_records, read_records
from samestep.errors import InputError
from samestep.files import cache_folder, replacing, require_writable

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
    if path.is_file():
        return path

    require_writable(path.parent, "SAMESTEP_CACHE")
    with locked(path):
        if not path.is_file():
            with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(record.fields) + "\n" for record in hub_records(HUB_SOURCE))
    return path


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
