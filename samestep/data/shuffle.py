"""The order of a source's rows, computed a row at a time, so that nothing as long as the source is held.

Stopped runs resume by this order, so it may never change. That is why it is plain 64-bit arithmetic and
uses none of NumPy's generators, whose streams differ between releases.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from samestep.data.rows import Ids
from samestep.data.spans import Spans, spans_of, within

BLOCK_ROWS = 128
WINDOW_ROWS = 256 * BLOCK_ROWS

_FEISTEL_ROUNDS = 8
_BLOCKS_AT_ONCE = 1 << 16
_Words = NDArray[np.uint64]


def order(draws: Ids, rows: int, key: str | None) -> Ids:
    """The row that each draw takes: shuffled by `key`, or for None as they are stored."""
    return draws % rows if key is None else shuffled(draws, rows, key)


def first_drawn(draws: int, rows: int, key: str | None) -> Spans:
    """The rows that the first `draws` have taken from the epoch that they end in, found a block at a time."""
    epoch, count = divmod(draws, rows)
    if key is None:
        return within(np.array([[0, count]]), 0, rows)

    # The windows that are finished hold the first blocks, whatever the order within them.
    finished = count - count % _window_rows(rows)
    blocks = finished // BLOCK_ROWS
    keys = _epoch_keys(key, np.array([epoch]))
    spans = [
        spans_of(shuffled(np.arange(finished, count) + epoch * rows, rows, key), 1),
        spans_of(_stored(np.arange(blocks * BLOCK_ROWS, finished), rows, keys), 1),
    ]
    for first in range(0, blocks, _BLOCKS_AT_ONCE):
        places = np.arange(first, min(first + _BLOCKS_AT_ONCE, blocks)) * BLOCK_ROWS
        turned = spans_of(_stored(places, rows, keys), BLOCK_ROWS)
        spans += [within(turned, 0, rows), within(turned - rows, 0, rows)]
    return np.concatenate(spans)


def shuffled(draws: Ids, rows: int, key: str) -> Ids:
    """The row that each draw from a source takes. Every `rows` draws are an epoch, with an order of its own.

    Blocks of neighbouring rows are shuffled and dealt into windows, then the rows of each window are
    shuffled. So storage serves a few hundred contiguous blocks at a time, and a step draws on all of them.
    A source no longer than a window is shuffled as a whole.
    """
    epoch, place = np.divmod(draws, rows)
    keys = _epoch_keys(key, epoch)

    window_rows = _window_rows(rows)
    window, slot = np.divmod(place, window_rows)
    first = window * window_rows
    place = first + _permuted(slot, np.minimum(window_rows, rows - first), _derived(keys, window + 2))
    return place if window_rows == rows else _stored(place, rows, keys)


def _epoch_keys(key: str, epochs: Ids) -> _Words:
    return _derived(np.frombuffer(hashlib.sha256(key.encode()).digest(), "<u8", count=1), epochs)


def _window_rows(rows: int) -> int:
    """Windows are of even size, since a short last one would hold few blocks."""
    windows = -(-rows // WINDOW_ROWS)
    return -(-rows // windows)


def _stored(place: Ids, rows: int, keys: _Words) -> Ids:
    """The row at each place among the shuffled blocks."""
    keys = np.broadcast_to(keys, place.shape)
    block, slot = np.divmod(place, BLOCK_ROWS)
    blocks = np.full_like(block, rows // BLOCK_ROWS)
    whole = block < blocks
    block[whole] = _permuted(block[whole], blocks[whole], _derived(keys[whole], 0))

    # A turn of the whole source moves the blocks' edges, and the rows that fill no block, each epoch.
    turn = (_derived(keys, 1) % np.uint64(rows)).astype(np.int64)
    return (block * BLOCK_ROWS + slot + turn) % rows


def _permuted(values: Ids, sizes: Ids, keys: _Words) -> Ids:
    """Each value's image under the permutation of range(size) that its key picks.

    A Feistel network permutes a grid slightly larger than the range, and a value that lands outside goes
    through again (Black and Rogaway, "Ciphers with Arbitrary Finite Domains").
    """
    width = np.sqrt(sizes).astype(np.uint64) + np.uint64(1)
    height = sizes.astype(np.uint64) // width + np.uint64(1)

    left, right = np.divmod(values.astype(np.uint64), width)
    for round_keys in _derived(keys, np.arange(_FEISTEL_ROUNDS)[:, None]):
        left, right = right, (left + _scrambled(round_keys ^ right) % height) % height
        height, width = width, height
    images = (left * width + right).astype(np.int64)

    if (outside := images >= sizes).any():
        images[outside] = _permuted(images[outside], sizes[outside], keys[outside])
    return images


def _derived(keys: _Words, labels: Ids | int) -> _Words:
    """An unrelated key for each label."""
    steps = np.array(labels, np.uint64, ndmin=1) + np.uint64(1)
    return _scrambled(keys + steps * np.uint64(0x9E3779B97F4A7C15))


def _scrambled(words: _Words) -> _Words:
    """The output function of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
