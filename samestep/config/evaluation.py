"""The `eval` and `samples` sections."""

from typing import Annotated

from pydantic import Field

from samestep.config.section import Count, OneOrMore, Section, Whole


class Eval(Section):
    """Validation during training."""

    every: Whole = 250
    """Steps between evaluations, which also run at step 0 and at the end; 0 leaves only those two."""
    tokens: Whole = 10_485_760
    """At most this many tokens, from the first validation rows; 0 turns validation off."""
    hellaswag: bool | str = False
    """Also score HellaSwag: true for the Hub's validation set, or a file of items."""


class Samples(Section):
    """Text generated during training."""

    prompts: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Prompts to continue or answer."""
    every: Whole | None = None
    """Steps between samples, which are also drawn at the end; `eval.every` if unset, 0 for the end only."""
    max_new_tokens: Count = 64
    """The most tokens in a sample."""
