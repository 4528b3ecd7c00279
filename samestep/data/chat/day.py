"""The day that a chat template is told it is.

Some templates write today's date into every example. A run must read the same rows when it resumes, on any
day and any machine, so the day goes into its notes, and is read back from its record.
"""

import json
import re
from contextlib import suppress
from datetime import date
from typing import TYPE_CHECKING

from samestep.files import user_path

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")

# Stopped runs hold these words, so they may never change.
_OPENING = "the chat template writes today's date, which for this run stays "
_NOTE = re.compile(re.escape(_OPENING) + r"(\d{4}-\d\d-\d\d)")


def fix_day(stock: "PreTrainedTokenizerBase", day: date) -> list[str]:
    """Put `day` wherever this tokenizer's template asks for the date. Returns the notes on that.

    Transformers hands a template only plain values, so it cannot be given another clock.
    """

    def fixed(text: str) -> str:
        return _CALL.sub(lambda call: json.dumps(day.strftime(call[2]), ensure_ascii=False), text)

    before = stock.chat_template
    after = (
        {name: fixed(text) for name, text in before.items()} if isinstance(before, dict) else fixed(before)
    )
    stock.chat_template = after

    notes = [] if after == before else [_OPENING + day.isoformat()]
    if re.search(r"strftime_now\s*\(", str(after)):
        notes.append(
            "the chat template works out how to write today's date, so a run resumes on a later day only "
            "with the same cache; to avoid that, set data.chat.template to a copy with a fixed date"
        )
    return notes


def day_of_run(run_dir: str) -> date:
    """The day that the run in this folder began with, or today for a new run."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        for note in json.loads((user_path(run_dir) / "run.json").read_bytes())["data_notes"]:
            if found := _NOTE.match(note):
                return date.fromisoformat(found[1])
    return date.today()
