"""One process at a time makes a file or folder of data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from samestep.console import say
from samestep.errors import InputError
from samestep.files import NO_ROOM, replacing

_PATIENCE_SECONDS = 2


@contextmanager
def locked(path: Path, lock_file: Path | None = None) -> Iterator[None]:
    """Hold the right to write `path`, however long the wait. A process that is killed gives it up.

    The lock is a hidden file beside `path`, unless another is given.
    """
    lock_file = lock_file or path.with_name(f".{path.name}.lock")
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=_PATIENCE_SECONDS)
    except Timeout:
        say(f"waiting for another process to prepare {path}")
        lock.acquire()

    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise InputError(f"{path}: {error.strerror}. Make room, and the same command continues.") from None
    finally:
        lock.release()


def make_once(path: Path, write: Callable[[Path], object]) -> None:
    """Unless `path` exists by this process's turn, `write` makes it, under another name until it is whole."""
    with locked(path):
        if not path.exists():
            with replacing(path) as draft:
                write(draft)
