"""Finding the tokenizer that a checkpoint was trained with, which no checkpoint records."""

from pathlib import Path

from samestep.console import say, warn
from samestep.convert.saved import Saved
from samestep.data.shards.nanogpt import META, read_alphabet
from samestep.data.tokenizers import Tokenizer, chars_tokenizer, load_tokenizer
from samestep.errors import InputError
from samestep.files import user_path

GPT2_TOKENS = 50_257
MAX_PADDING = 1024
PADDED_TO = 8  # a padded vocabulary is a multiple of this at least, as 50,304 is


def find_tokenizer(saved: Saved, rows: int, given: str | None, config: str | None) -> Tokenizer | None:
    """The one given, else the one a user would expect. None, with a warning, rather than a wild guess."""
    if given is not None:
        tokenizer = _given(given)
    else:
        found = _beside_config(config) if config else _characters(saved, rows) or _gpt2(rows)
        if found is None:
            warn(
                f"found no tokenizer for {rows:,} tokens, so the folder has none and cannot read text. "
                "Import again with --tokenizer; for a character model, that is nanoGPT's data/NAME/meta.pkl."
            )
            return None
        tokenizer = found

    sizes = f"{saved.path} knows {rows:,} tokens, but {given or tokenizer.name} has {tokenizer.vocab_size:,}"
    if tokenizer.vocab_size > rows:
        raise InputError(f"--tokenizer: {sizes}. Name the one that the model was trained with.")
    padding = rows - tokenizer.vocab_size
    if padding >= MAX_PADDING or (padding and rows % PADDED_TO):
        warn(f"{sizes}. The rest count as padding; check that the model was trained with this tokenizer.")
    return tokenizer


def _given(name: str) -> Tokenizer:
    if name == "chars":
        raise InputError(f"--tokenizer: chars does not say which characters. Name the corpus's {META}.")
    path = user_path(name)
    if (path / META).is_file():
        path /= META
    if path.suffix != ".pkl":
        return load_tokenizer(name)

    if not path.is_file():
        raise InputError(f"--tokenizer: there is no file {path}. nanoGPT keeps it in data/NAME/.")
    if (alphabet := read_alphabet(path)) is None:
        raise InputError(f"--tokenizer: {path} lists no characters under itos. Name the tokenizer instead.")
    return chars_tokenizer(alphabet)


def _characters(saved: Saved, rows: int) -> Tokenizer | None:
    """nanoGPT writes out/ckpt.pt, and reads data/DATASET/meta.pkl, from its own folder."""
    folder = saved.path.absolute().parent
    places = [folder]
    if isinstance(dataset := saved.settings.get("dataset"), str):
        places += [root / "data" / dataset for root in (folder, *folder.parents[:2], Path())]

    for meta in (place / META for place in places):
        if meta.is_file() and (alphabet := read_alphabet(meta)):
            if len(alphabet) != rows:
                raise InputError(
                    f"{meta} lists {len(alphabet):,} characters, but {saved.path} knows {rows:,} tokens. "
                    f"Give the {META} or tokenizer that it was trained with, by --tokenizer."
                )
            say(f"Taking the characters from {meta}.")
            return chars_tokenizer(alphabet)
    return None


def _gpt2(rows: int) -> Tokenizer | None:
    return _if_loadable("gpt2") if 0 <= rows - GPT2_TOKENS < MAX_PADDING else None


def _beside_config(config: str) -> Tokenizer | None:
    path = Path(config)
    if not path.exists():
        return _if_loadable(config)  # a Hub id
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    if any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
        return _if_loadable(str(folder))
    model = folder / "tokenizer.model"
    return _if_loadable(str(model)) if model.is_file() else None


def _if_loadable(name: str) -> Tokenizer | None:
    try:
        tokenizer = load_tokenizer(name)
    except InputError as error:  # the weights can be converted offline too
        warn(str(error))
        return None
    say(f"Taking the tokenizer of {name}.")
    return tokenizer
