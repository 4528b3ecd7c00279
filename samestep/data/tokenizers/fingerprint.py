"""Knowing a tokenizer by content. Shards and runs store the result, so nothing here may ever change."""

import hashlib
import json
from typing import Any

import numpy as np
import tokenizers

GPT2_FINGERPRINT = "bd482fd8e6ef895d175812298dd3b3dc"

# Releases of Transformers spell one normalizer or pre-tokenizer in several ways, so these two are known by
# what they do to texts.
PROBES = (
    "The quick brown Fox's DOG'S camelCase snake_case isn't 1234567 3.14, x86-64 a/b (c)... $5!?",
    "  two  spaces   three\tTab\t\tx\n\nline \n indented\r\n        eight.\n/path  ",
    " caf\u00e9 cafe\u0301 \u00c9\u00df \ufb01 "
    "\uff21\uff11 \u00bd\u00a0\u200b\u2581\u2028\u0007\u201cq\u201d",
    "\n\u4f60\u597d\uff0c\u4e16\u754c\u3002\u3053\u3093\u306b\u3061\u306f \ud55c\uad6d \u041c\u0438\u0440 "
    "\u0633\u0644\u0627\u0645 \u0939\u093f\u0902\u0926\u0940 \U0001f642\U0001f44d\U0001f3fd\n",
)


def tokenizer_fingerprint(backend: tokenizers.Tokenizer, tree: dict[str, Any], separator: int | None) -> str:
    """`tree` is the backend's definition, parsed."""
    model = tree["model"]
    scores = [score for _, score in model["vocab"]] if model["type"] == "Unigram" else []
    content = [
        sorted((token, text) for text, token in backend.get_vocab().items()),
        [pair if isinstance(pair, str) else " ".join(pair) for pair in model.get("merges", [])],
        np.array(scores, "<f4").tobytes().hex(),  # JSON loses a double's last digit
        sorted(token["id"] for token in tree["added_tokens"] if not token["special"]),
        [backend.encode(probe, add_special_tokens=False).ids for probe in PROBES],
        separator,
    ]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
