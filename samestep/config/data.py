"""The `data` section, with `data.chat`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from samestep.config.section import Count, Fraction, OneOrMore, Positive, Section


class Chat(Section):
    """How conversations become rows, when `data.kind` is `chat` or `preference`."""

    template: str | None = None
    """A chat template to use and export: `plain`, `chatml`, a Jinja file, Jinja text, or the Hub id or folder
    of a tokenizer that has one. If unset, the tokenizer's own, or else `plain`."""
    train_on_prompts: bool = False
    """Train every token, not only the replies."""
    skip_malformed: bool = False
    """Count and skip malformed records instead of refusing the file."""
    ignore_fields: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Fields of records and messages to overlook, such as a `label` that is no verdict on the reply."""


def known_encoding(name: str | None) -> str | None:
    try:
        "".encode("utf-8" if name is None else name)
    except (LookupError, ValueError):
        raise ValueError("should be one of Python's encodings, such as utf-8, cp1251 or gbk") from None
    return name


class Source(Section):
    """One entry of `data.train` or `data.val`. A bare string stands for its `path`."""

    path: str | None = None
    """A file, folder or glob."""
    hub: str | None = None
    """A data set on the Hugging Face Hub, instead of `path`."""
    name: str | None = None
    """The Hub data set's configuration. For a `path`, the source's name in the metrics."""
    split: str | None = None
    """The Hub data set's split; `train` if unset."""
    revision: str | None = None
    """The Hub data set's branch, tag or commit."""
    kind: Literal["text"] | None = None
    """Among chat data: this source is plain text, of which every token is trained."""
    field: str | None = None
    """The field of each record that holds the text; `text` if unset."""
    fields: dict[str, str] = Field(default_factory=dict)
    """Chat data: the file's own name for each standard field, as in `{instruction: question}`."""
    encoding: Annotated[str | None, AfterValidator(known_encoding)] = None
    """The encoding of its text, JSON and CSV files, such as `cp1251` or `gbk`; guessed if unset."""
    weight: Positive | None = None
    """This source's share of the rows, relative to the others. With no weights, an epoch reads every
    source once; beside other weights, an unset one is 1."""
    fetch: str | None = None
    """A public corpus to download or make at `path` when nothing is there: `fineweb-edu`, `tiny-shakespeare`,
    `pydoc`, `stdlib-qa` or `stdlib-pairs`."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Source) else {"path": str(value)}

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("needs exactly one of path and hub")
        if self.path is not None and (self.split or self.revision):
            raise ValueError(
                "split and revision choose from a Hub data set; with path, name the files to use"
            )
        return self


class Data(Section):
    """What the model is trained and validated on."""

    kind: Literal["text", "chat", "preference"] = "text"
    """Plain documents, conversations whose replies are trained, or pairs of a chosen and a rejected reply."""
    train: Annotated[list[Source], OneOrMore] = Field(default_factory=list)
    """Training sources: shards, raw files, folders, globs or Hub data sets. Required."""
    val: Annotated[list[Source], OneOrMore] = Field(default_factory=list)
    """Validation sources. By default a folder's own validation shards, else each source's tail."""
    val_fraction: Annotated[Fraction, Field(lt=1)] = 0.01
    """The tail of each source that is held out when it has no validation data; 0 holds out nothing."""
    seq_len: Count = 1024
    """Tokens in a row."""
    shuffle: bool = True
    """A new order of rows each epoch. If false, text row n starts at token n * seq_len."""
    isolate_documents: bool = False
    """Text: no attention across the separator, and positions restart there. Conversations always are."""
    chat: Chat = Chat()

    @model_validator(mode="after")
    def _only_replies(self) -> Self:
        if self.kind == "preference" and self.chat.train_on_prompts:
            raise ValueError(
                "compares replies, as kind is preference, so chat.train_on_prompts must be false"
            )
        return self

    @property
    def packed(self) -> bool:
        """Whether a row holds several examples, which must not see each other."""
        return self.kind != "text" or self.isolate_documents
