"""The `eval` and `samples` sections."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from samestep.config.section import Count, Fraction, Number, OneOrMore, Positive, Section, Whole

Convention = Literal["both", "nanogpt", "harness"]
TopP = Annotated[Fraction, Field(gt=0)]


class Eval(Section):
    """Validation during training."""

    every: Whole = 250
    """Steps between evaluations, which also run at step 0 and at the end; 0 leaves only those two."""
    tokens: Whole = 10_485_760
    """At most this many tokens, from the first validation rows; 0 turns validation off."""
    hellaswag: bool | str = False
    """Also score HellaSwag: true for the Hub's validation set, or a file of items."""
    hellaswag_convention: Convention = "both"
    """Score it as build-nanogpt does, as lm-evaluation-harness does, or both ways in twice the time."""
    hellaswag_items: Count | None = None
    """Score only this many items, from the first."""
    tasks: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Also score these tasks, groups or tags of lm-evaluation-harness. Needs the extra `harness`."""
    task_folder: str | None = None
    """A folder of task files of your own, in the harness's YAML. They cannot run code."""
    task_limit: Count | None = None
    """Score only this many items of each task, from the first."""
    task_fewshot: Whole | None = None
    """Solved examples before each item; each task's own number if unset."""


class Sampling(Section):
    """How the tokens of a reply are chosen."""

    max_new_tokens: Count = 64
    """The most tokens to generate."""
    temperature: Number = 1.0
    """Divides the logits: lower is more predictable, and 0 is greedy."""
    top_k: Whole = 50
    """Draw from this many of the likeliest tokens; 0 for all."""
    top_p: TopP = 1.0
    """Draw from the fewest tokens whose probabilities add up to this."""
    repetition_penalty: Positive = 1.0
    """Above 1, tokens already in the prompt or the reply become less likely."""
    greedy: bool = False
    """Always take the likeliest token."""


# The defaults of `samestep generate` and `samestep chat`, where a long reply holds up no training.
STREAMED = Sampling(max_new_tokens=256)


class Prompt(Section):
    """One entry of `samples.prompts`. A bare string stands for its `text`."""

    text: str
    """What to continue or answer."""
    max_new_tokens: Count | None = None
    """Replaces `samples.max_new_tokens` for this prompt."""
    temperature: Number | None = None
    """Replaces `samples.temperature` for this prompt."""
    top_k: Whole | None = None
    """Replaces `samples.top_k` for this prompt."""
    top_p: TopP | None = None
    """Replaces `samples.top_p` for this prompt."""
    repetition_penalty: Positive | None = None
    """Replaces `samples.repetition_penalty` for this prompt."""
    greedy: bool | None = None
    """Replaces `samples.greedy` for this prompt."""
    raw: bool | None = None
    """Replaces `samples.raw` for this prompt."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, dict) and "text" not in value:  # YAML reads a bare `ROMEO:` as a mapping
            raise ValueError("a prompt is a string, in quotes if it holds a colon, or a mapping with `text`")
        return value if isinstance(value, dict | Prompt) else {"text": value}


class Samples(Sampling):
    """Text generated during training."""

    prompts: Annotated[list[Prompt], OneOrMore] = Field(default_factory=list)
    """Prompts to continue or to answer: strings, or mappings with settings of their own."""
    raw: bool = False
    """Continue the prompts as they are, even where the tokenizer has a chat template."""
    every: Whole | None = None
    """Steps between samples, which are also drawn at the end; `eval.every` if unset, 0 for the end only."""

    def sampling_for(self, prompt: Prompt) -> Sampling:
        settings = self.model_dump() | prompt.model_dump(exclude_none=True)
        return Sampling(**{name: settings[name] for name in Sampling.model_fields})
