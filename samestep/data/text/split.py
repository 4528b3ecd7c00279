"""Dividing text between training and validation, so that the two never share a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from samestep.config import Recipe
from samestep.data.shards.tokens import TextRows, Tokens, tail_length
from samestep.data.sources import source_weights
from samestep.data.stream import RowStream
from samestep.data.text.sources import Splits, TextSource
from samestep.data.tokenizers import Tokenizer
from samestep.errors import InputError
from samestep.files import user_path

# Smaller files, such as an empty __init__.py, are alike by chance.
_TELLING_BYTES = 256


@dataclass(frozen=True)
class _Part:
    """The tokens that one source gives to training, or to validation."""

    splits: Splits
    tokens: Tokens

    @property
    def name(self) -> str:
        return self.splits.source.name


def open_text(
    recipe: Recipe, train: Sequence[TextSource], val: Sequence[TextSource], tokenizer: Tokenizer
) -> tuple[RowStream, list[TextRows], list[str]]:
    """The training stream, the validation rows of each source, and notes for the user."""
    data = recipe.data
    notes = [note for source in [*train, *val] for note in source.notes]

    trained, held = [], [_given_val(source.splits(tokenizer)) for source in val]
    for source in train:
        splits = source.splits(tokenizer)
        tokens, own_val = _training_tokens(splits), splits.val if splits.train else Tokens()
        if not val and not own_val:
            kept = len(tokens) - tail_length(len(tokens), data.val_fraction)
            tokens, own_val = tokens.cut(0, kept), tokens.cut(kept, len(tokens))

        trained.append(_Part(splits, tokens))
        notes.append(f"{source.name}: {len(tokens):,} tokens to train on")
        if not val and len(own_val) > 1:
            held.append(_Part(splits, own_val))
            notes[-1] += f", {len(own_val):,} held out"
        if splits.train and splits.test:
            notes[-1] += f", {len(splits.test):,} in test shards left out"

    _require_apart(trained, held)
    stream = _stream(recipe, trained)
    notes += stream.notes
    return stream, [TextRows(part.name, part.tokens, data.seq_len) for part in held], notes


def _training_tokens(splits: Splits) -> Tokens:
    """A validation or test shard is trained on only when the recipe names that very file."""
    if not splits.train and not user_path(splits.source.origin).is_file():
        raise InputError(
            f"data.train: {splits.source.origin} holds only validation or test shards. Add its training "
            "shards, or prepare it again in an empty folder."
        )
    return splits.train or splits.val or splits.test


def _given_val(splits: Splits) -> _Part:
    tokens = splits.val or splits.train or splits.test
    if len(tokens) < 2:
        raise InputError(
            f"data.val: {splits.source.origin} holds one token, so nothing to predict. Add text."
        )
    return _Part(splits, tokens)


def _stream(recipe: Recipe, parts: Sequence[_Part]) -> RowStream:
    data = recipe.data
    weights = source_weights(data.train)
    runs = [(part.name, part.tokens) for part in parts]
    if weights is None:
        # As one run, the sources lose no tokens at their ends.
        name = "+".join([part.name for part in parts[:3]] + ["..."] * (len(parts) > 3))
        runs = [(name, Tokens([stretch for part in parts for stretch in part.tokens.stretches]))]

    for name, tokens in runs:
        if len(tokens) <= data.seq_len:
            raise InputError(
                f"data.train: {name} has {len(tokens):,} tokens to train on, and one row takes "
                f"{data.seq_len + 1:,}. Add text, or lower data.seq_len."
            )
    sources = [TextRows(name, tokens, data.seq_len) for name, tokens in runs]
    return RowStream(sources, weights, seed=recipe.seed, shuffle=data.shuffle)


def _require_apart(trained: Sequence[_Part], held: Sequence[_Part]) -> None:
    """Refuse the same shard, file or Hub data set on both sides, under whatever name."""
    for val in held:
        val_inputs = _inputs(val, surely=True)
        for train in (part for part in trained if part.splits is not val.splits):
            shared: Path | str | None = train.tokens.shared_with(val.tokens)
            if not shared and not _same_shards(train.splits, val.splits):
                shared = next((name for key, name in _inputs(train).items() if key in val_inputs), None)
            if shared:
                what = "" if train.splits.source.inputs and isinstance(shared, Path) else f" ({shared})"
                raise InputError(
                    f"data: {train.splits.source.origin} would train on text{what} that "
                    f"{val.splits.source.origin} gives to validation. Name it only once. With data.val "
                    "unset, the end of each source is held out."
                )


def _same_shards(first: Splits, second: Splits) -> bool:
    """Whether two sources draw on one preparation, whose shards alone then tell what is shared."""
    homes = [
        {folder.manifest.shards for folder in splits.shards.folders if folder.manifest}
        for splits in (first, second)
    ]
    return bool(homes[0] & homes[1])


def _inputs(part: _Part, *, surely: bool = False) -> dict[tuple[str, str | None], str]:
    """The names, by content, of the documents' files that a part draws on, as far as manifests tell.

    A manifest does not say where in the shards each file lies. So `surely` gives, for a tail, the last.
    """
    used = {stretch.shard.hash for stretch in part.tokens.stretches}
    found = {}
    for manifest in (folder.manifest for folder in part.splits.shards.folders if folder.manifest):
        for split in {entry.split for entry in manifest.shards if entry.hash in used}:
            inputs = [entry for entry in manifest.job.inputs if entry.split == split]
            is_tail = split == "train" and len(part.tokens) < len(part.splits.train)
            for entry in inputs[-1:] if surely and is_tail else inputs:
                if entry.bytes is None or entry.bytes >= _TELLING_BYTES:
                    found[entry.hash, entry.field] = entry.name
    return found
