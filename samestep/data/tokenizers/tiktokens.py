"""OpenAI's encodings, as stock definitions."""

import json
from dataclasses import replace
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers

from samestep.data.tokenizers.encoders import BYTE_LETTERS, TiktokenEncoder, choose_encoder
from samestep.data.tokenizers.fingerprint import GPT2_FINGERPRINT
from samestep.data.tokenizers.tiktoken_internals import parts_of
from samestep.data.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from samestep.errors import InputError, first_line

_GPT2_REPOSITORY = "openai-community/gpt2"
_ROLES = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}


def gpt2_tokenizer(name: str) -> Tokenizer:
    """Built once and then found in the cache, which saves most of a second at each start."""
    from samestep.data.fingerprints import remembered  # its lock is slow to import, and workers need none

    known = remembered("the GPT-2 tokenizer", tokenizers.__version__, _gpt2_parts)
    definition = known["files"]["tokenizer.json"]
    files = {file: text.encode() for file, text in known["files"].items()}

    encoder = choose_encoder(json.loads(definition), GPT2_FINGERPRINT)
    return Tokenizer(name, known["size"], known["separator"], GPT2_FINGERPRINT, definition, files, encoder)


def _gpt2_parts() -> dict[str, Any]:
    """From the Hub's copies of the two files that tiktoken pins, so that no other host is needed."""
    paths = _gpt2_file("vocab.json"), _gpt2_file("merges.txt")
    damaged = InputError(
        f"tokenizer: {paths[0]} or the merges.txt beside it is not GPT-2's. Remove "
        f"{_GPT2_REPOSITORY} from the Hub's cache, so that they are downloaded again."
    )
    try:
        backend = tokenizers.Tokenizer(models.BPE.from_file(*paths))
    except Exception:  # the Rust library raises bare Exceptions
        raise damaged from None

    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT])

    built = Tokenizer.built("gpt2", backend, _ROLES)
    if built.fingerprint != GPT2_FINGERPRINT:
        raise damaged

    return {
        "size": built.vocab_size,
        "separator": built.separator,
        "files": {file: content.decode() for file, content in built.files.items()},
    }


def _gpt2_file(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(_GPT2_REPOSITORY, name), str):
        return cached
    try:
        return hf_hub_download(_GPT2_REPOSITORY, name)
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        raise InputError(
            f"tokenizer: cannot download GPT-2's {name} from the Hub ({first_line(error)}). Connect once, "
            "name a folder that holds a tokenizer, or use tokenizer=bytes."
        ) from None


def tiktoken_tokenizer(encoding_name: str) -> Tokenizer:
    import tiktoken

    name = f"tiktoken:{encoding_name}"
    if encoding_name in ("gpt2", "r50k_base"):
        return gpt2_tokenizer(name)
    if encoding_name not in (known := tiktoken.list_encoding_names()):
        raise InputError(f"tokenizer: tiktoken has no encoding {encoding_name!r}. It has {', '.join(known)}.")
    try:
        encoding = tiktoken.get_encoding(encoding_name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"tokenizer: cannot download {name} ({first_line(error)}). Connect once, or set "
            "TIKTOKEN_CACHE_DIR to a folder that holds it."
        ) from None

    # tiktoken's own manual reads these three attributes to extend an encoding.
    pattern, ranks, special = parts_of(encoding)
    built = Tokenizer.built(name, _backend(pattern, ranks, special), _ROLES if END_OF_TEXT in special else {})
    return replace(built, encoder=TiktokenEncoder(pattern, ranks))


def _backend(pattern: str, ranks: dict[bytes, int], special: dict[str, int]) -> tokenizers.Tokenizer:
    def spelt(token: bytes) -> str:
        return token.decode("latin-1").translate(BYTE_LETTERS)

    # tiktoken joins any two tokens that make a third, the lowest first.
    merges = sorted(
        (rank, ranks[token[:at]], token[:at], token[at:])
        for token, rank in ranks.items()
        for at in range(1, len(token))
        if token[:at] in ranks and token[at:] in ranks
    )
    # Transformers numbers added tokens from the vocabulary's length, so unused ids need names too.
    special_names = {token: text for text, token in reversed(special.items())}
    names = {rank: spelt(token) for token, rank in ranks.items()} | special_names
    vocabulary = {names.get(token, f"<|unused_{token}|>"): token for token in range(max(names) + 1)}

    pairs = [(spelt(left), spelt(right)) for *_, left, right in merges]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=True))
    # In the stock regex dialect `{1,3}+` repeats, and `$` ends any line.
    stock_pattern = pattern.replace("{1,3}+", "{1,3}").replace("+$", r"+\z")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(stock_pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special_names.values()))
    return backend
