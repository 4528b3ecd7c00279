"""The one tokenizer class, and the two tokenizers that need no file: `bytes` and `chars`.

Every kind is first written as a stock `tokenizer.json`, and that definition alone decides the ids. So what
is trained on is what an export gives, and a saved copy is the same tokenizer.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from samestep.data.tokenizers.encoders import BYTE_LETTERS, Encoder, TokenIds, choose_encoder
from samestep.data.tokenizers.fingerprint import tokenizer_fingerprint
from samestep.data.tokenizers.spans import Span, cut_into_spans, encode_span
from samestep.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MODEL_FILE = "tokenizer.model"

END_OF_TEXT = "<|endoftext|>"


@dataclass(frozen=True, repr=False, eq=False)
class Tokenizer:
    """Text to ids and back. It adds no token, and text that spells a special token stays text."""

    name: str
    vocab_size: int  # the highest id, plus one
    separator: int | None  # goes before each document
    fingerprint: str  # by content; the name and the chat template are no part of it
    definition: str  # as in tokenizer.json
    files: Mapping[str, bytes]  # the stock folder
    encoder: Encoder

    @classmethod
    def of(
        cls, name: str, backend: tokenizers.Tokenizer, separator: int | None, files: Mapping[str, bytes]
    ) -> Self:
        """Takes `backend` over."""
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None

        definition = backend.to_str()
        tree = json.loads(definition)
        fingerprint = tokenizer_fingerprint(backend, tree, separator)
        size = max(backend.get_vocab().values()) + 1
        return cls(name, size, separator, fingerprint, definition, files, choose_encoder(tree, fingerprint))

    @classmethod
    def built(
        cls,
        name: str,
        backend: tokenizers.Tokenizer,
        roles: Mapping[str, str],
        other_files: Mapping[str, bytes] | None = None,
    ) -> Self:
        """One that is defined here. `roles` names its special tokens, as in `{"eos_token": "</s>"}`."""
        config = {
            # Other classes rebuild the definition from the vocabulary, in their own model's way.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "backend": "tokenizers",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **roles,
        }
        files = {
            "tokenizer.json": backend.to_str().encode(),
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
            **(other_files or {}),
        }
        separator = roles.get("eos_token") or roles.get("bos_token")
        return cls.of(name, backend, backend.token_to_id(separator) if separator else None, files)

    def encode(self, text: str) -> list[int]:
        return self.encoder(text).tolist()

    def spans(self, pieces: Iterable[str]) -> Iterator[Span]:
        """A document in short spans, whose ids join to those of the whole. An empty one has none."""
        return cut_into_spans(self.encoder, pieces)

    def encode_span(self, span: Span) -> TokenIds:
        return encode_span(self.encoder, span)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelt out; ids beyond the vocabulary spell nothing."""
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def fits(self, rows: int) -> bool:
        """Whether an embedding of this size lacks at most added tokens, as some published models' do."""
        added = self._backend.get_added_tokens_decoder() if rows < self.vocab_size else {}
        return all(token in added for token in range(rows, self.vocab_size))

    def hf(self) -> "PreTrainedTokenizerBase":
        """A new stock tokenizer, the caller's to change."""
        from transformers import AutoTokenizer

        with TemporaryDirectory() as folder:
            self.save(folder)
            stock = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        stock.name_or_path = self.name
        # It would look for this file in the folder that is gone.
        stock.sentencepiece_model = self.files.get(MODEL_FILE)
        return stock

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Add the files that `AutoTokenizer` reads to a folder."""
        for name, content in self.files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.definition)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_backend"}

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, {self.vocab_size} tokens)"


def bytes_tokenizer() -> Tokenizer:
    """A byte of UTF-8 is its own id, and 256 is the separator."""
    backend = tokenizers.Tokenizer(models.BPE({letter: byte for byte, letter in BYTE_LETTERS.items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer.built("bytes", backend, {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT})


def chars_tokenizer(alphabet: Iterable[str]) -> Tokenizer:
    """A character's id is its place in `alphabet`. There is no separator, and no other token."""
    letters = list(alphabet)
    if not letters:
        raise InputError("tokenizer: chars takes its alphabet from the text, which is empty.")
    if len(set(letters)) < len(letters) or any(len(letter) != 1 for letter in letters):
        raise InputError("tokenizer: the alphabet of chars must list single characters, each once.")

    backend = tokenizers.Tokenizer(models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    backend.decoder = decoders.Fuse()
    return Tokenizer.built("chars", backend, {})
