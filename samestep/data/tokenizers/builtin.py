"""The two tokenizers that need no file: `bytes` and `chars`."""

from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from samestep.data.tokenizers.encoders import BYTE_LETTERS
from samestep.data.tokenizers.tokenizer import Tokenizer
from samestep.errors import InputError

END_OF_TEXT = "<|endoftext|>"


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
