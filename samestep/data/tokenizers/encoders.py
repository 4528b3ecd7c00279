"""The fastest way from text to the ids that a definition gives. Each encoder can be pickled."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from samestep.data.tokenizers.fingerprint import GPT2_FINGERPRINT
from samestep.errors import InputError

if TYPE_CHECKING:
    import tiktoken

TokenIds = NDArray[np.int64]
Encoder = Callable[[str], TokenIds]

# Byte-level vocabularies write each byte as a visible character.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {b: chr(256 + n) for n, b in enumerate(_OTHERS)}


def choose_encoder(tree: dict[str, Any], fingerprint: str) -> Encoder:
    """`tree` is a parsed tokenizer.json."""
    model, before = tree["model"], tree["pre_tokenizer"]
    if fingerprint == GPT2_FINGERPRINT:
        return _gpt2_encoder(model["vocab"])

    options = ("merges", "unk_token", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
    plain = not tree["normalizer"] and all(token["special"] for token in tree["added_tokens"])
    if plain and model["type"] == "BPE" and not any(map(model.get, options)):
        if before is None:
            return CharEncoder(model["vocab"])
        in_order = all(model["vocab"].get(letter) == byte for byte, letter in BYTE_LETTERS.items())
        if in_order and before["type"] == "ByteLevel" and not before["add_prefix_space"]:
            return encode_bytes
    return StockEncoder(tree)


def encode_bytes(text: str) -> TokenIds:
    return np.frombuffer(text.encode(), np.uint8).astype(np.int64)


class CharEncoder:
    def __init__(self, vocabulary: Mapping[str, int]) -> None:
        known = {ord(text): token for text, token in vocabulary.items() if len(text) == 1}
        self._table = np.full(max(known, default=0) + 2, -1, np.int64)  # the last stands for all beyond
        self._table[list(known)] = list(known.values())

    def __call__(self, text: str) -> TokenIds:
        points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        ids = self._table.take(points, mode="clip")
        if len(ids) and ids.min() < 0:
            raise InputError(
                f"tokenizer: chars has no token for {text[ids.argmin()]!r}, which was not in the text that "
                "it was made from. Remove that character, or train with tokenizer=bytes."
            )
        return ids


class TiktokenEncoder:
    def __init__(self, pattern: str, ranks: dict[bytes, int]) -> None:
        self._pattern = pattern
        self._ranks = ranks

    @cached_property
    def _encoding(self) -> "tiktoken.Encoding":
        import tiktoken

        return tiktoken.Encoding(
            "samestep", pat_str=self._pattern, mergeable_ranks=self._ranks, special_tokens={}
        )

    def __call__(self, text: str) -> TokenIds:
        return np.array(self._encoding.encode_ordinary(text), np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._pattern, self._ranks)


class StockEncoder:
    def __init__(self, tree: dict[str, Any]) -> None:
        if tree["model"]["type"] == "Unigram":
            # Unigram finds special tokens in text by itself. Give them spellings that no text has.
            special = {token["content"] for token in tree["added_tokens"] if token["special"]}
            vocab = [[_hidden(text) if text in special else text, n] for text, n in tree["model"]["vocab"]]
            added = [
                token | {"content": _hidden(token["content"])} if token["special"] else token
                for token in tree["added_tokens"]
            ]
            tree = tree | {"model": tree["model"] | {"vocab": vocab}, "added_tokens": added}
        self._definition = json.dumps(tree)

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._definition)
        backend.encode_special_tokens = True  # that is, as ordinary text
        return backend

    def __call__(self, text: str) -> TokenIds:
        return np.array(self._backend.encode(text, add_special_tokens=False).ids, np.int64)

    def __getstate__(self) -> dict[str, str]:
        return {"_definition": self._definition}


def _hidden(special: str) -> str:
    return f"\ufdd0{special}\ufdd1"  # Unicode's noncharacters


def _gpt2_encoder(vocabulary: Mapping[str, int]) -> TiktokenEncoder:
    from tiktoken_ext.openai_public import r50k_pat_str

    to_latin = {ord(letter): byte for byte, letter in BYTE_LETTERS.items()}
    ranks = {text.translate(to_latin).encode("latin-1"): token for text, token in vocabulary.items()}
    ranks.pop(b"<|endoftext|>", None)
    return TiktokenEncoder(r50k_pat_str, ranks)
