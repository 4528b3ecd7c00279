"""Public corpora that a recipe can ask for by name, with `fetch`."""

import hashlib
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from samestep.config.data import Source
from samestep.console import say
from samestep.data.chat import stdlib_qa
from samestep.data.locking import make_once
from samestep.data.prepare import prepare
from samestep.data.prepare.inputs import HUB_PREFIX, suggest_elsewhere
from samestep.data.shards.manifest import MANIFEST, PROGRESS
from samestep.errors import InputError, first_line, suggestion
from samestep.files import require_writable, user_path

FINEWEB_EDU = "hub:HuggingFaceFW/fineweb-edu"
FINEWEB_EDU_SAMPLE = "sample-10BT"
FINEWEB_EDU_FOLDER = "edu_fineweb10B"
FINEWEB_EDU_VAL_TOKENS = 100_000_000  # build-nanogpt's first shard

SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def fetch_missing(source: Source) -> None:
    """Make a source's corpus at its path, unless something whole is there already."""
    if source.fetch is None:
        return
    if source.fetch not in CORPORA:
        raise InputError(
            f"data: no corpus to fetch is named {source.fetch}.{suggestion(source.fetch, CORPORA)} "
            f"The names are {', '.join(CORPORA)}."
        )
    if source.path is None:
        raise InputError(f"data: `fetch: {source.fetch}` needs a `path` to write to, in place of `hub`.")

    path = user_path(source.path)
    if not _is_there(path):
        require_writable(path if path.is_dir() else path.parent, "data")
        CORPORA[source.fetch](path)


def _is_there(path: Path) -> bool:
    if not path.is_dir():
        return path.exists()

    # One listing, since another process may be starting or finishing this folder.
    names = {entry.name for entry in path.iterdir() if not entry.name.startswith(".")}
    return MANIFEST in names or (bool(names) and PROGRESS not in names)


def _fineweb_edu(folder: Path) -> None:
    say(f"preparing FineWeb-Edu in {folder}: 10 billion tokens, 20 GB. If stopped, it continues next time.")
    suggest_elsewhere(
        Source(hub=FINEWEB_EDU.removeprefix(HUB_PREFIX), name=FINEWEB_EDU_SAMPLE),
        FINEWEB_EDU_FOLDER,
        f"copy the whole folder {FINEWEB_EDU_FOLDER} to this machine, in place of {folder.absolute()}",
        val_tokens=FINEWEB_EDU_VAL_TOKENS,
    )
    say("`samestep plan` gives memory and disk without it, if you add data.train=ANY_TEXT_FILE.")
    prepare(FINEWEB_EDU, folder, name=FINEWEB_EDU_SAMPLE, val_tokens=FINEWEB_EDU_VAL_TOKENS)


def _one_file(write: Callable[[Path], object], path: Path) -> None:
    if path.is_dir():
        raise InputError(f"data: {path} is a folder, and this corpus is one file. Give a file's path.")
    make_once(path, write)


def _tiny_shakespeare(path: Path) -> None:
    say(f"downloading {SHAKESPEARE_URL}")
    advice = "Save it at the recipe's path yourself, or set data.train to another text."
    try:
        with urlopen(SHAKESPEARE_URL, timeout=30) as response:
            text = response.read(1 << 21)
    except (OSError, HTTPException) as error:
        raise InputError(f"data: cannot download {SHAKESPEARE_URL} ({first_line(error)}). {advice}") from None

    if hashlib.sha256(text).hexdigest() != SHAKESPEARE_SHA256:
        raise InputError(f"data: {SHAKESPEARE_URL} gave something other than Tiny Shakespeare. {advice}")
    path.write_bytes(text)


def _pydoc(path: Path) -> None:
    from pydoc_data.topics import topics

    # Some topics are listed under several names, and a repeat could fall on both sides of the split.
    texts = dict.fromkeys(topics[name].strip() for name in sorted(topics))
    path.write_text("\n\n".join(texts) + "\n", encoding="utf-8")


CORPORA: dict[str, Callable[[Path], None]] = {
    "fineweb-edu": _fineweb_edu,
    "tiny-shakespeare": partial(_one_file, _tiny_shakespeare),
    "pydoc": partial(_one_file, _pydoc),
    "stdlib-qa": partial(_one_file, stdlib_qa.write),
    "stdlib-pairs": partial(_one_file, stdlib_qa.write_pairs),
}
