"""Tokenizers that Transformers loads: those on the Hub, and folders."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import tokenizers

from samestep.data.tokenizers.builtin import END_OF_TEXT
from samestep.data.tokenizers.tokenizer import Tokenizer
from samestep.errors import InputError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

KINDS = "a Hub id, a folder, a SentencePiece .model file, tiktoken:NAME, gpt2, bytes or chars"


def stock_tokenizer(location: str, name: str, revision: str | None) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        stock = AutoTokenizer.from_pretrained(location, revision=revision, trust_remote_code=False)
    except Exception as error:  # the Rust library raises bare Exceptions
        raise InputError(f"tokenizer: cannot load {name} ({first_line(error)}). Give {KINDS}.") from None
    return from_transformers(stock, name)


def from_transformers(stock: "PreTrainedTokenizerBase", name: str) -> Tokenizer:
    """A copy of a stock tokenizer as it is now, with its chat template."""
    if not hasattr(stock, "backend_tokenizer"):
        raise InputError(
            f"tokenizer: {name} is a {type(stock).__name__}, which has no tokenizer.json. If it comes with a "
            "SentencePiece .model file, name that."
        )
    # Given a model's config and no vocabulary, Transformers makes up a tokenizer of a few special tokens.
    if len(stock.get_vocab().keys() - stock.get_added_vocab().keys()) == 0:
        raise InputError(f"tokenizer: {name} holds no vocabulary. Give {KINDS}.")

    with TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        saved = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in saved}
    backend = tokenizers.Tokenizer.from_str(stock.backend_tokenizer.to_str())
    return Tokenizer.of(name, backend, _separator(stock), files)


def _separator(stock: "PreTrainedTokenizerBase") -> int | None:
    """The token that the model saw at the start of a document."""
    if stock.encode("")[:1] == [stock.bos_token_id]:
        return stock.bos_token_id
    # A chat model's end token ends a turn, not a document.
    candidates = (stock.get_added_vocab().get(END_OF_TEXT), stock.eos_token_id, stock.bos_token_id)
    return next((token for token in candidates if token is not None), None)
