"""From a file, folder or glob to files, in an order that is the same on every machine."""

import glob
import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import xxhash

from samestep.data.fingerprints import file_fact
from samestep.data.reading.formats import holds_records
from samestep.errors import InputError, suggestion
from samestep.files import user_path

# What operating systems and editors leave behind.
_LITTER = re.compile(r"\..*|~\$.*|.*~|__macosx|__pycache__|thumbs\.db|desktop\.ini|icon\r", re.IGNORECASE)
# What describes a data set, in a folder of its records.
_PAPERWORK = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_infos?\.json", re.IGNORECASE)
_STATE = "state.json"  # of a data set that `save_to_disk` wrote


def find_files(path: str | os.PathLike[str]) -> list[Path]:
    """A file itself, a folder's files at any depth, or a glob's matches. Never empty."""
    if not os.fspath(path):
        raise InputError("a data path is empty. Name a file, folder or glob.")
    named = user_path(path)
    try:
        if named.is_file():
            return [named]
        if named.exists() and not named.is_dir():
            raise InputError(f"{path}: a pipe or device cannot be read twice. Save it to a file first.")
        found = _without_leftovers([file for match in _matches(named) for file in _files_of(match)])
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}.") from None

    if not found:
        raise InputError(f"{path}: holds no files, hidden ones aside. Name the folder that has the data.")
    return sorted(set(found), key=_order)


def content_hash(path: str | os.PathLike[str]) -> str:
    """A digest of a file's bytes."""
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def remembered_hash(path: Path) -> str:
    """`content_hash`, for which a file is read again only after it is touched."""
    return file_fact(path, "hash", lambda: content_hash(path))


def _matches(named: Path) -> list[Path]:
    if named.is_dir():
        return [named]

    # A folder that exists is meant as written, even with brackets in its name.
    base = next(parent for parent in named.parents if parent.is_dir())
    pattern = str(named.relative_to(base))
    if not glob.has_magic(pattern):
        near = (
            suggestion(named.name, (entry.name for entry in base.iterdir())) if base == named.parent else ""
        )
        raise InputError(f"{named}: no such file or folder.{near}")

    matches = [Path(match) for match in glob.glob(pattern, root_dir=base, recursive=True)]  # noqa: PTH207
    if kept := [base / match for match in matches if not any(map(_LITTER.fullmatch, match.parts))]:
        return kept
    raise InputError(f"{named}: no file matches this pattern.")


def _files_of(match: Path) -> list[Path]:
    if not match.is_dir():
        return [match]
    files = list(_walk(match, frozenset()))
    data = [file for file in files if not _PAPERWORK.fullmatch(file.name)]
    return data if any(holds_records(file.name) for file in data) else files


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    if missing := [path for path in _saved_files(folder) if not path.exists()]:
        raise InputError(f"{missing[0]}: missing, though {_STATE} lists it. Copy or save the data set again.")

    for entry in folder.iterdir():
        if _LITTER.fullmatch(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry, above | {real})
        elif entry.is_file():
            yield entry
        elif not entry.exists():
            raise InputError(
                f"{entry}: a link to a file that is missing. Restore the file, or remove the link."
            )


def _without_leftovers(files: list[Path]) -> list[Path]:
    """Beside a saved data set's files lie its description, and a copy from each `map` that was run on it."""
    saved = {folder: set(_saved_files(folder)) for folder in {file.parent for file in files}}

    def is_left_over(file: Path) -> bool:
        own = file.suffix == ".arrow" or file.name in (_STATE, "dataset_info.json")
        listed = saved[file.parent]
        return file.name == "dataset_dict.json" or (own and bool(listed) and file not in listed)

    return [file for file in files if not is_left_over(file)]


def _saved_files(folder: Path) -> list[Path]:
    """The files of the data set that `save_to_disk` wrote in a folder, if it did."""
    if not (folder / "dataset_info.json").is_file() or not (folder / _STATE).is_file():
        return []
    try:
        state = json.loads((folder / _STATE).read_bytes())
        return [folder / entry["filename"] for entry in state["_data_files"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{folder / _STATE}: damaged. Copy or save the data set again.") from None


def _order(path: Path) -> tuple[list[list[str | int]], str]:
    """By name, with numbers by value, so that part-2 comes before part-10."""
    names = [re.split(r"([0-9]+)", unicodedata.normalize("NFC", part)) for part in path.parts]
    return [[int(run) if at % 2 else run for at, run in enumerate(name)] for name in names], str(path)
