"""Which chat template a run uses."""

from dataclasses import replace
from datetime import date
from pathlib import Path

from samestep.data.chat.day import fix_day
from samestep.data.chat.template import Refused, Template
from samestep.data.tokenizers import Tokenizer, from_transformers, load_tokenizer
from samestep.errors import InputError, suggestion
from samestep.files import user_path

_KEY = "data.chat.template"
_BUNDLED = {path.stem: path for path in sorted((Path(__file__).parent / "templates").glob("*.jinja"))}


def choose_template(
    tokenizer: Tokenizer, spec: str | None, day: date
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
    notes += fix_day(stock, day)  # only in this copy, so the export follows the calendar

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
    try:
        borrowed = load_tokenizer(spec).hf().chat_template
    except InputError as error:
        raise InputError(f"{_KEY}: {error}") from None
    if not borrowed:
        raise InputError(f"{_KEY}: {spec} has no chat template. Name an instruction-tuned model, or a file.")
    return borrowed
