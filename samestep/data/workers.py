"""Work on every core.

The workers are fresh interpreters that run this module, joined to their parent by pipes alone. Forking is
unsafe once a process has threads or CUDA, and `multiprocessing`'s other ways run the caller's script again.
A worker ends when its pipe closes, so none outlives a parent that was killed, as loky's do. Each worker
imports what this module does, so that is kept light.
"""

import os
import pickle
import select
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import IO, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from samestep.data.shards.formats import dtype_for
from samestep.data.tokenizers import Span, Tokenizer
from samestep.errors import InputError

# A span of text, or None where a document starts.
TextBatch = Sequence[Span | None]
Tag = TypeVar("Tag")
Request = TypeVar("Request")
Response = TypeVar("Response")

# Fewer batches than this are encoded sooner than a worker starts.
_WORTH_WORKERS = 4


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def encoded(
    tokenizer: Tokenizer, batches: Iterable[tuple[TextBatch, Tag]], workers: int
) -> Generator[tuple[NDArray, Tag], None, None]:
    """The ids of each batch, in order, with its tag. Only a few batches for each worker are read ahead."""
    batches = iter(batches)
    first = list(islice(batches, _WORTH_WORKERS))
    if workers == 1 or len(first) < _WORTH_WORKERS:
        yield from ((_encode(tokenizer, batch), tag) for batch, tag in chain(first, batches))
        return

    pool = Pool(partial(_encode, tokenizer), workers)
    pending: deque[tuple[Future[NDArray], Tag]] = deque()
    try:
        for batch, tag in chain(first, batches):
            pending.append((pool.submit(batch), tag))
            while pending and (len(pending) > 2 * workers or pending[0][0].done()):
                oldest, its_tag = pending.popleft()
                yield oldest.result(), its_tag
        yield from ((future.result(), tag) for future, tag in pending)
    finally:
        pool.close()


def _encode(tokenizer: Tokenizer, batch: TextBatch) -> NDArray:
    dtype = dtype_for(tokenizer.vocab_size)
    separator = np.array([] if tokenizer.separator is None else [tokenizer.separator], dtype)
    parts = [separator if span is None else tokenizer.encode_span(span) for span in batch]
    return np.concatenate([separator[:0], *parts], dtype=dtype, casting="unsafe")


class Pool(Generic[Request, Response]):
    """Calls `work`, which each worker is sent once. Each thread starts one, then only waits on its pipes."""

    def __init__(self, work: Callable[[Request], Response], size: int) -> None:
        self._work = work
        self._threads = ThreadPoolExecutor(size)
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._starting = threading.Lock()
        self._closed = False

    def submit(self, task: Request) -> Future[Response]:
        return self._threads.submit(self._ask, task)

    def close(self) -> None:
        """End the workers, whatever they are doing."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._starting:
            self._closed = True
        for worker in self._workers.values():
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers.values():
            with suppress(BrokenPipeError), worker:
                worker.kill()

    def _ask(self, task: Request) -> Response:
        messages: list[Any] = [task]
        if (thread := threading.get_ident()) not in self._workers:
            with self._starting:
                if self._closed:
                    raise CancelledError
                self._workers[thread] = _start_worker()
            messages.insert(0, self._work)

        worker = self._workers[thread]
        assert worker.stdin and worker.stdout
        try:
            for message in messages:
                _send(message, worker.stdin)
            reply = pickle.load(worker.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise RuntimeError(
                f"a tokenizing process ended with status {worker.wait()}. If memory ran out, use fewer "
                "workers. The same command continues from here."
            ) from None

        if isinstance(reply, InputError):
            raise reply
        return reply


def _start_worker() -> subprocess.Popen[bytes]:
    single = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], "1")
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **single, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers
    )


def _send(message: Any, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _serve() -> None:
    # Whatever a library prints must stay out of the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    threading.Thread(target=_end_with_parent, daemon=True).start()

    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), replies:
        work = pickle.load(sys.stdin.buffer)
        while True:
            try:
                _send(work(pickle.load(sys.stdin.buffer)), replies)
            except InputError as error:
                _send(error, replies)


def _end_with_parent() -> None:
    """Even in the middle of a long task, whose files the next run will take over."""
    pipe = select.poll()
    pipe.register(sys.stdin, select.POLLHUP)
    pipe.poll()
    os._exit(0)
