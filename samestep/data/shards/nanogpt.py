"""The alphabet that nanoGPT keeps beside the shards of a character-level corpus."""

import io
import pickle
from typing import NoReturn

from samestep.data.remote import File
from samestep.errors import InputError, first_line

META = "meta.pkl"
_MAX_BYTES = 1 << 26


class _PlainValues(pickle.Unpickler):
    """A pickle can call only what it imports, and this one imports nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and samestep runs no code from a file")


def read_alphabet(path: File) -> list[str] | None:
    """The characters of a `meta.pkl` in the order of their ids; None if it lists no tokens."""
    try:
        with path.open("rb") as file:
            meta = _PlainValues(io.BytesIO(file.read(_MAX_BYTES))).load()
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path}: not nanoGPT's plain dict of vocab_size, stoi and itos ({first_line(error)}). "
            "Make it again, or remove it and set `tokenizer`."
        ) from None

    table = meta.get("itos") if isinstance(meta, dict) else None
    if not isinstance(table, dict | list):
        return None

    alphabet = [table.get(index) for index in range(len(table))] if isinstance(table, dict) else table
    characters = [entry for entry in alphabet if isinstance(entry, str) and len(entry) == 1]
    if not alphabet or len(set(characters)) != len(alphabet):
        raise InputError(
            f"{path}: its itos does not give each id from 0 a character of its own. Remove it and set "
            "`tokenizer` to the one that made the shards."
        )
    return characters
