"""The order of a source's rows, computed a row at a time, so that nothing as long as the source is held.

Stopped runs resume by this order, so it may never change. That is why it is plain 64-bit arithmetic and
uses none of NumPy's generators, whose streams differ between releases.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from samestep.data.rows import Ids

BLOCK_ROWS = 128
WINDOW_ROWS = 256 * BLOCK_ROWS

_FEISTEL_ROUNDS = 8
_Words = NDArray[np.uint64]


def shuffled(draws: Ids, rows: int, key: str) -> Ids:
    """The row that each draw from a source takes. Every `rows` draws are an epoch, with an order of its own.

    Blocks of neighbouring rows are shuffled and dealt into windows, then the rows of each window are
    shuffled. So storage serves a few hundred contiguous blocks at a time, and a step draws on all of them.
    A source no longer than a window is shuffled as a whole.
    """
    epoch, place = np.divmod(draws, rows)
    base = np.frombuffer(hashlib.sha256(key.encode()).digest(), "<u8", count=1)
    keys = _derived(base, epoch)

    # Windows are of even size, since a short last one would hold few blocks.
    windows = -(-rows // WINDOW_ROWS)
    window_rows = -(-rows // windows)
    window, slot = np.divmod(place, window_rows)
    first = window * window_rows
    place = first + _permuted(slot, np.minimum(window_rows, rows - first), _derived(keys, window + 2))
    if windows == 1:
        return place

    block, within = np.divmod(place, BLOCK_ROWS)
    blocks = np.full_like(block, rows // BLOCK_ROWS)
    whole = block < blocks
    block[whole] = _permuted(block[whole], blocks[whole], _derived(keys[whole], 0))

    # A turn of the whole source moves the blocks' edges, and the rows that fill no block, each epoch.
    turn = (_derived(keys, 1) % np.uint64(rows)).astype(np.int64)
    return (block * BLOCK_ROWS + within + turn) % rows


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
