"""Writing files so that a crash leaves the old version or the new one, never half of either."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samestep.errors import InputError

PathLike = str | os.PathLike[str]

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# One scheme, or fsspec's chain of them. A single letter is a drive.
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+._:-]+:)/(/?)", re.IGNORECASE)
# A user and password before the host, which may hold slashes, or a query, as a signed URL has.
_CREDENTIALS = re.compile(r"(?<=:/)(/?)(?:[^/]*:.*|[^/]+)@|\?[\w-]+=.*", re.DOTALL)


def is_url(name: PathLike) -> bool:
    """`Path` turns s3://bucket into s3:/bucket, so that counts too, unless there is a folder named `s3:`."""
    found = _SCHEME.match(os.fspath(name))
    return found is not None and (bool(found[2]) or not os.path.isdir(found[1]))  # noqa: PTH112


def without_credentials(url: PathLike) -> str:
    return _CREDENTIALS.sub(lambda found: "?***" if found[1] is None else f"{found[1]}***@", os.fspath(url))


def refuse_url(name: PathLike, key: str | None = None) -> None:
    """`key` names the setting."""
    if not is_url(name):
        return
    on_hub = re.match(r"hf:|https?:/+(huggingface|hf)\.co/", os.fspath(name))
    raise InputError(
        f"{f'{key}: ' if key else ''}{without_credentials(name)} is a URL. Give a path on this machine, and "
        f"copy or mount the files{'. A Hub repository goes by its id, ORG/NAME' if on_hub else ''}."
    )


def user_path(name: PathLike, key: str | None = None) -> Path:
    """With a leading ~ expanded. As in a shell, a ~name that is no user's stays as it is written."""
    refuse_url(name, key)
    if "\0" in os.fspath(name):
        raise InputError(
            f"{name}: a path cannot hold a zero byte. In YAML, write backslashes in single quotes."
        )
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises there)


def flush_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at; on success it takes the place of `path`."""
    draft = path.with_name(f".{path.name}.partial")
    remove(draft)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            flush_to_disk(written)
        if path.is_dir():
            remove(path)
        draft.replace(path)
        flush_to_disk(path.parent)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    """Delete a file or folder if it is there. A folder is hidden first, so it never looks half full."""
    if path.is_dir() and not path.is_symlink():
        hidden = path.with_name(f".{path.name}.removed")
        shutil.rmtree(hidden, ignore_errors=True)
        shutil.rmtree(path.rename(hidden))
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def require_writable(folder: Path, key: str) -> None:
    """Refuse a folder that cannot be made or written in, without making it. `key` names the setting."""
    refuse_url(folder, key)
    existing = next(path for path in [folder.absolute(), *folder.absolute().parents] if os.path.exists(path))  # noqa: PTH110
    probe = existing / f".samestep-probe-{os.getpid()}"
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise InputError(
            f"{key}: cannot write in {folder} ({existing}: {error.strerror}). Choose another folder."
        ) from None


def require_vacant(folder: Path, key: str) -> None:
    """Refuse an output folder that holds anything, or that cannot be written."""
    if folder.is_dir() and any(folder.iterdir()):
        raise InputError(f"{key}: {folder} is not empty. Choose a new folder, or empty it.")
    require_writable(folder, key)


def cache_folder() -> Path:
    """Where prepared data is kept between runs: $SAMESTEP_CACHE, else samestep/ in the user's cache."""
    if chosen := os.environ.get("SAMESTEP_CACHE"):
        return user_path(chosen, "SAMESTEP_CACHE")
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return user_path(caches, "XDG_CACHE_HOME") / "samestep"
