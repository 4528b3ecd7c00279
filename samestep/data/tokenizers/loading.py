"""From the `tokenizer` key to a tokenizer."""

import os
import re
from pathlib import Path

from samestep.data.model_folders import model_folder, run_of
from samestep.data.tokenizers.sentencepieces import sentencepiece_tokenizer
from samestep.data.tokenizers.stock import KINDS, stock_tokenizer
from samestep.data.tokenizers.tiktokens import gpt2_tokenizer, tiktoken_tokenizer
from samestep.data.tokenizers.tokenizer import MODEL_FILE, Tokenizer, bytes_tokenizer
from samestep.errors import InputError, suggestion
from samestep.files import user_path

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model")


def load_tokenizer(spec: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """The tokenizer that `spec` names. `revision` is a Hub tokenizer's branch, tag or commit."""
    name = os.fspath(spec)
    if name == "bytes":
        return bytes_tokenizer()
    if name == "chars":
        raise InputError(
            "tokenizer: chars takes its alphabet from raw training text, and there is none here. "
            "Name the folder of a model that was trained with it, or use bytes."
        )
    if name == "gpt2":
        return gpt2_tokenizer(name)
    if name.startswith("tiktoken:"):
        return tiktoken_tokenizer(name.removeprefix("tiktoken:"))

    path = user_path(name)
    if name and (path.is_dir() or run_of(path)):
        return _from_folder(model_folder(path, "tokenizer"), name)
    if path.is_file():
        return sentencepiece_tokenizer(path, name)
    if not _HUB_ID.fullmatch(name) or path.suffix.lower() in (".model", ".json"):
        raise InputError(f"tokenizer: there is no file or folder {name!r}. Give {KINDS}.")

    try:
        return stock_tokenizer(name, name, revision)
    except InputError as error:
        near = "" if "/" in name else suggestion(name, ["gpt2", "bytes", "chars"])
        raise InputError(f"{error}{near}") from None


def _from_folder(folder: Path, name: str) -> Tokenizer:
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        raise InputError(f"tokenizer: {name} holds no tokenizer files, such as tokenizer.json. Give {KINDS}.")
    if (folder / MODEL_FILE).is_file() and not any(folder.glob("tokenizer*.json")):
        return sentencepiece_tokenizer(folder / MODEL_FILE, name)
    return stock_tokenizer(str(folder), name, None)
