"""The `data.chat` section."""

from samestep.config.section import Section


class Chat(Section):
    """How conversations become rows, when `data.kind` is `chat`."""

    template: str | None = None
    """A chat template to use instead of the tokenizer's own."""
    train_on_prompts: bool = False
    """Train every token, not only the replies."""
    skip_malformed: bool = False
    """Count and skip malformed records instead of refusing the file."""
