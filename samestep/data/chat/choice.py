"""Which chat template a run uses, and what day that template is told it is.

Some templates write today's date into every example. A run must read the same rows when it resumes, on any
day and any machine, so the day goes into its notes, and is read back from its record.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from samestep.data.chat.template import Refused, Template
from samestep.data.tokenizers import Tokenizer, from_transformers, load_tokenizer
from samestep.errors import InputError, prefixed, suggestion
from samestep.files import user_path

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_KEY = "data.chat.template"
_BUNDLED = {path.stem: path for path in sorted((Path(__file__).parent / "templates").glob("*.jinja"))}

_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")

# Stopped runs hold these words, so they may never change.
_OPENING = "the chat template writes today's date, which for this run stays "
_NOTE = re.compile(re.escape(_OPENING) + r"(\d{4}-\d\d-\d\d)")


def choose_template(
    tokenizer: Tokenizer, spec: str | None, run_dir: str
) -> tuple[Tokenizer, Template, list[str]]:
    """The tokenizer that carries the run's template, that template, and notes on the choice."""
    stock, notes = tokenizer.hf(), []
    is_own = spec is None and bool(stock.chat_template)
    if spec is None and not is_own:
        if stock.eos_token is None:
            raise InputError(
                f"tokenizer: {tokenizer.name} has no chat template, and no end-of-text token to end a reply "
                "with. Choose another, such as bytes."
            )
        notes.append(
            f"the tokenizer has no chat template, so `plain` is used and exported; {_KEY} sets another"
        )

    if not is_own:
        stock.chat_template = _text_of(spec or "plain")
        tokenizer = replace(tokenizer, files=from_transformers(stock, tokenizer.name).files)
    notes += _fix_day(stock, _day_of_run(run_dir))  # only in this copy, so the export follows the calendar

    try:
        template = Template(stock)
    except Refused as error:
        which = f"the chat template of {tokenizer.name}" if is_own else f"{_KEY}: this template"
        raise InputError(
            f"{which} cannot render a question and its reply: {str(error).rstrip('.')}. "
            f"Correct it, or set {_KEY}=plain."
        ) from None

    if template.end_of_turn is None:
        problem = (
            f"ends a reply with {template.endings[-1]!r}, which holds no special token of {tokenizer.name}"
        )
        if not is_own:
            raise InputError(
                f"{_KEY}: this template {problem}, so the model could never stop. End each reply with "
                "{{ eos_token }}, as `plain` does, or choose a tokenizer that has the token."
            )
        notes.append(f"the chat template {problem}, so the model will not learn to stop; try {_KEY}=plain")
    return tokenizer, template, notes


def _text_of(spec: str) -> str | dict[str, str]:
    if "{{" in spec or "{%" in spec:
        return spec

    path = _BUNDLED.get(spec) or user_path(spec)
    if path.is_file():
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"{_KEY}: cannot read {path} as UTF-8 text: {error}.") from None

    if not path.is_dir() and ("/" not in spec or path.suffix in (".jinja", ".j2", ".txt")):
        raise InputError(
            f"{_KEY}: {spec} is not {', '.join(_BUNDLED)}, a file, a folder or a Hub id."
            + suggestion(spec, _BUNDLED)
        )
    with prefixed(_KEY):
        borrowed = load_tokenizer(spec).hf().chat_template
    if not borrowed:
        raise InputError(f"{_KEY}: {spec} has no chat template. Name an instruction-tuned model, or a file.")
    return borrowed


def _fix_day(stock: "PreTrainedTokenizerBase", day: date) -> list[str]:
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


def _day_of_run(run_dir: str) -> date:
    """The day that the run in this folder began with, or today for a new run."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        for note in json.loads((user_path(run_dir) / "run.json").read_bytes())["data_notes"]:
            if found := _NOTE.match(note):
                return date.fromisoformat(found[1])
    return date.today()
