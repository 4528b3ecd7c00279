"""Tokenizers of every kind, behind one class that exports to stock Transformers."""

from samestep.data.tokenizers.loading import load_tokenizer
from samestep.data.tokenizers.spans import Span
from samestep.data.tokenizers.stock import from_transformers, trusting_tokenizers
from samestep.data.tokenizers.tokenizer import Tokenizer, chars_tokenizer

__all__ = [
    "Span",
    "Tokenizer",
    "chars_tokenizer",
    "from_transformers",
    "load_tokenizer",
    "trusting_tokenizers",
]
