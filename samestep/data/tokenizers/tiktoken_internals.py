"""tiktoken shows an encoding's parts only under private names, as its own README uses them."""

from typing import Any


def parts_of(encoding: Any) -> tuple[str, dict[bytes, int], dict[str, int]]:
    """Its pattern, the ranks of its tokens, and its special tokens."""
    return encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens
