"""From a recipe to the rows of its run."""

from collections.abc import Sequence
from dataclasses import replace

from samestep.config import Recipe
from samestep.data.fetch import fetch_missing
from samestep.data.model_folders import adapter_tokenizer
from samestep.data.prepare.preparing import alphabet_of
from samestep.data.stream import Corpus
from samestep.data.text.sources import TextSource, find_sources
from samestep.data.text.split import open_text
from samestep.data.tokenizers import Tokenizer, chars_tokenizer, load_tokenizer
from samestep.data.tokenizers.encoders import CharEncoder
from samestep.data.tokenizers.stock import with_tokens
from samestep.errors import InputError


def open_corpus(recipe: Recipe) -> Corpus:
    """Fetch, prepare and check a recipe's data.

    Every process calls this before a process group exists. One does the work under a file lock, and the
    others wait on that lock, which has no timeout.
    """
    if not recipe.data.train:
        raise InputError("data.train: no training data. Name some, as in data.train=corpus.txt.")
    for source in [*recipe.data.train, *recipe.data.val]:
        fetch_missing(source)

    train, val = find_sources(recipe.data) if recipe.data.kind == "text" else ([], [])
    tokenizer, added = with_tokens(_tokenizer(recipe, [*train, *val]), recipe.model.add_tokens)
    if recipe.data.kind == "text":
        return replace(open_text(recipe, train, val, tokenizer), added_ids=added)

    from samestep.data.chat.sources import open_chat

    return replace(open_chat(recipe, tokenizer), added_ids=added)


def _tokenizer(recipe: Recipe, sources: Sequence[TextSource]) -> Tokenizer:
    """The one the recipe names, else its adapter's, the pretrained model's, the shards' own, or GPT-2's."""
    named, model = recipe.tokenizer, recipe.model
    if named is not None and named != "chars":
        return load_tokenizer(named, revision=model.revision if named == model.pretrained else None)

    if recipe.tuning.adapter and (folder := adapter_tokenizer(recipe.tuning.adapter)):
        inherited: Tokenizer | None = load_tokenizer(folder)
    elif model.pretrained:
        inherited = load_tokenizer(model.pretrained, revision=model.revision)
    else:
        inherited = next((own for source in sources if (own := source.own_tokenizer())), None)
    if named is None:
        return inherited or load_tokenizer("gpt2")

    # An alphabet made afresh would give other ids than those that the model or the shards hold.
    if inherited and isinstance(inherited.encoder, CharEncoder):
        return inherited
    if inherited or not sources or any(source.shards for source in sources):
        raise InputError(
            "tokenizer: chars takes its alphabet from raw text, for a model trained from scratch. With "
            "shards, chat data or a pretrained model, leave `tokenizer` unset or choose another."
        )

    # A later phase's new characters come last, so that adding it changes no earlier row.
    letters = alphabet_of([entry for source in sources for entry in source.inputs])
    for added in (phase.data.train for phase in recipe.phases if phase.data.train):
        for source in added:
            fetch_missing(source)
        later, _ = find_sources(recipe.data.model_copy(update={"train": added, "val": []}))
        if any(source.shards for source in later):
            raise InputError("phases: tokenizer chars takes its alphabet from raw text, so not from shards.")
        letters = letters + alphabet_of([entry for source in later for entry in source.inputs])
    return chars_tokenizer(dict.fromkeys(letters))
