"""Dividing text between training and validation, so that the two never share a token."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import cast

from samestep.config import Recipe
from samestep.config.data import Data
from samestep.data.fingerprints import fingerprint_of
from samestep.data.rows import RowSource
from samestep.data.shards.tokens import Tokens
from samestep.data.sources import source_weights
from samestep.data.stream import Corpus, RowStream
from samestep.data.text.rows import SourceTokens, TextRows
from samestep.data.text.sources import Splits, TextSource, find_sources
from samestep.data.tokenizers import Tokenizer
from samestep.errors import InputError

# Smaller files, such as an empty __init__.py, are alike by chance.
_TELLING_BYTES = 256
# Shards of unknown making are searched this far for a separator.
_SEARCHED_TOKENS, _SEARCHED_AT_ONCE = 1 << 24, 1 << 16


def open_text(
    recipe: Recipe, train: Sequence[TextSource], val: Sequence[TextSource], tokenizer: Tokenizer
) -> Corpus:
    """The training stream, the validation rows of each source, and notes for the user."""
    data = recipe.data
    sources, held_out, notes = text_rows(data, train, val, tokenizer)
    stream = RowStream(sources, source_weights(data.train), seed=recipe.seed, shuffle=data.shuffle)
    notes += stream.notes

    stop_ids = () if tokenizer.separator is None else (tokenizer.separator,)
    kind = "isolated text" if data.packed else "text"
    fingerprint = fingerprint_of(kind, tokenizer.fingerprint, stream.fingerprint)
    return Corpus(tokenizer, stream, held_out, data.packed, stop_ids, fingerprint, notes)


def text_rows(
    data: Data, train: Sequence[TextSource], val: Sequence[TextSource], tokenizer: Tokenizer
) -> tuple[list[TextRows], list[TextRows], list[str]]:
    """Those that train, those that validate, and notes."""
    notes = [note for source in [*train, *val] for note in source.notes]

    given = [_given_val(source.splits(tokenizer)) for source in val]
    trained, own = _divided(data, train, tokenizer, notes)
    held = given or own
    _require_apart(trained, held)
    return _training_rows(data, trained, tokenizer), [_rows(data, [part], tokenizer) for part in held], notes


class TextPhases:
    """Opens each phase in turn, apart from the first one's validation."""

    def __init__(self, tokenizer: Tokenizer, first: Sequence[RowSource], val: Sequence[RowSource]) -> None:
        self.first = cast("Sequence[TextRows]", first)
        self._tokenizer = tokenizer
        self._held = [part for rows in cast("Sequence[TextRows]", val) for part in rows.sources]
        self._known = {part.key: part for rows in self.first for part in rows.sources}

    def later(self, recipe: Recipe) -> tuple[list[TextRows], list[str]]:
        data = recipe.data
        train, _ = find_sources(data.model_copy(update={"val": []}))
        notes = [note for source in train for note in source.notes]
        trained, _ = _divided(data, train, self._tokenizer, notes)

        new = [part for part in trained if part.key not in self._known]
        _require_apart(new, self._held)
        notes += [
            f"{part.name}: starts from its beginning, so it repeats text of the earlier source {earlier.name}"
            for part, earlier, _ in _overlaps(new, list(self._known.values()))
        ]
        self._known |= {part.key: part for part in new}
        return _training_rows(data, trained, self._tokenizer), notes


def _divided(
    data: Data, train: Sequence[TextSource], tokenizer: Tokenizer, notes: list[str]
) -> tuple[list[SourceTokens], list[SourceTokens]]:
    """What each source trains, and what it holds out where the recipe names no validation data."""
    val, trained, held, seen = data.val, [], [], Counter[str]()
    for source in train:
        splits = source.splits(tokenizer)
        tokens, own_val = _training_tokens(splits), splits.val if splits.train else Tokens()
        if not val and not own_val:
            # The tail is rounded up, as in nanoGPT's split.
            kept = len(tokens) - math.ceil(len(tokens) * Fraction(str(data.val_fraction)))
            tokens, own_val = tokens.cut(0, kept), tokens.cut(kept, len(tokens))

        part = SourceTokens(splits, tokens)
        trained.append(replace(part, copy=seen[part.key]))
        seen[part.key] += 1
        notes.append(f"{source.name}: {len(tokens):,} tokens to train on")
        if not val and len(own_val) > 1:
            held.append(SourceTokens(splits, own_val))
            notes[-1] += f", {len(own_val):,} held out"
        if splits.train and splits.test:
            notes[-1] += f", {len(splits.test):,} in test shards left out"
    return trained, held


def _training_tokens(splits: Splits) -> Tokens:
    """A validation or test shard is trained on only when the recipe names that very file."""
    if not splits.train and not splits.source.is_file:
        raise InputError(
            f"data.train: {splits.source.origin} holds only validation or test shards. Add its training "
            "shards, or prepare it again in an empty folder."
        )
    return splits.train or splits.val or splits.test


def _given_val(splits: Splits) -> SourceTokens:
    tokens = splits.val or splits.train or splits.test
    if len(tokens) < 2:
        raise InputError(
            f"data.val: {splits.source.origin} holds one token, so nothing to predict. Add text."
        )
    return SourceTokens(splits, tokens)


def _training_rows(data: Data, parts: Sequence[SourceTokens], tokenizer: Tokenizer) -> list[TextRows]:
    # As one run, unweighted sources lose no tokens at their ends.
    runs = [parts] if parts and source_weights(data.train) is None else [[part] for part in parts]
    found = [_rows(data, run, tokenizer) for run in runs]
    for rows in found:
        if len(rows.tokens) <= data.seq_len:
            raise InputError(
                f"data.train: {rows.name} has {len(rows.tokens):,} tokens to train on, and one row takes "
                f"{data.seq_len + 1:,}. Add text, or lower data.seq_len."
            )
    if parts and data.isolate_documents:
        _require_separators(parts, tokenizer)
    return found


def _rows(data: Data, parts: Sequence[SourceTokens], tokenizer: Tokenizer) -> TextRows:
    name = "+".join([part.name for part in parts[:3]] + ["..."] * (len(parts) > 3))
    tokens = Tokens([stretch for part in parts for stretch in part.tokens.stretches])
    separator = tokenizer.separator if data.isolate_documents else None
    return TextRows(name, tokens, data.seq_len, tuple(parts), separator)


def _require_separators(parts: Sequence[SourceTokens], tokenizer: Tokenizer) -> None:
    """Without them nothing would be isolated. `prepare` writes one before each document."""
    if tokenizer.separator is None:
        raise InputError(
            f"data.isolate_documents: the tokenizer {tokenizer.name} has no separator to tell documents "
            "apart. Choose one that has, such as bytes, or set it to false."
        )
    for part in parts:
        if all(folder.manifest for folder in part.splits.shards.folders):
            continue
        end = min(len(part.tokens), _SEARCHED_TOKENS)
        starts = range(0, end, _SEARCHED_AT_ONCE)
        chunks = (part.tokens.read([start], min(_SEARCHED_AT_ONCE, end - start)) for start in starts)
        if not any(tokenizer.separator in chunk for chunk in chunks):
            raise InputError(
                f"data.isolate_documents: the first {end:,} tokens of {part.splits.source.origin} hold no "
                f"separator (id {tokenizer.separator} in {tokenizer.name}), so its documents cannot be told "
                "apart. Make its shards with `samestep prepare`, or set it to false."
            )


def _require_apart(trained: Sequence[SourceTokens], held: Sequence[SourceTokens]) -> None:
    for train, val, shared in _overlaps(trained, held):
        what = "" if train.splits.source.inputs and isinstance(shared, Path) else f" ({shared})"
        raise InputError(
            f"data: {train.splits.source.origin} would train on text{what} that "
            f"{val.splits.source.origin} gives to validation. Name it only once. With data.val "
            "unset, the end of each source is held out."
        )


def _overlaps(
    ours: Sequence[SourceTokens], theirs: Sequence[SourceTokens]
) -> Iterator[tuple[SourceTokens, SourceTokens, Path | str]]:
    """The pairs that have the same shard, file or Hub data set, under whatever name, and which that is."""
    for other in theirs:
        their_inputs = _inputs(other, surely=True)
        for part in (part for part in ours if part.splits is not other.splits):
            shared: Path | str | None = part.tokens.shared_with(other.tokens)
            if not shared and not _same_shards(part.splits, other.splits):
                shared = next((name for key, name in _inputs(part).items() if key in their_inputs), None)
            if shared:
                yield part, other, shared


def _same_shards(first: Splits, second: Splits) -> bool:
    """Whether two sources draw on one preparation, whose shards alone then tell what is shared."""
    homes = [
        {folder.manifest.shards for folder in splits.shards.folders if folder.manifest}
        for splits in (first, second)
    ]
    return bool(homes[0] & homes[1])


def _inputs(part: SourceTokens, *, surely: bool = False) -> dict[tuple[str, str | None], str]:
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
