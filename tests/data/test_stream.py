"""The row stream, over sources whose rows say which they are."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.data.rows import Rows
from samestep.data.shuffle import BLOCK_ROWS, WINDOW_ROWS, shuffled
from samestep.data.stream import RowStream

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@dataclass
class Numbered:
    number: int
    size: int
    name: str = "source"
    fingerprint: str = ""

    def __len__(self):
        return self.size

    def read(self, indices):
        assert ((indices >= 0) & (indices < self.size)).all()
        ids = np.stack([np.full_like(indices, self.number), indices], axis=1)
        return Rows(ids, ids, ids, np.full(len(ids), 2))


def stream_of(sizes, *args, **options):
    return RowStream([Numbered(*pair) for pair in enumerate(sizes)], *args, **options)


def rows(stream, positions):
    return [tuple(row) for row in stream.read(np.array(positions, np.int64)).input_ids.tolist()]


@seeded
@given(
    sizes=st.lists(st.integers(1, 60), min_size=1, max_size=5),
    batch=st.integers(1, 40),
    processes=st.integers(1, 5),
    epoch=st.sampled_from([0, 1, 10**12]),
    seed=st.integers(0, 2**32),
    shuffle=st.booleans(),
)
def test_an_epoch_holds_every_row_once_however_it_is_read(sizes, batch, processes, epoch, seed, shuffle):
    stream = stream_of(sizes, seed=seed, shuffle=shuffle)
    positions = range(epoch * sum(sizes), (epoch + 1) * sum(sizes))

    seen = {}
    for first in range(0, len(positions), batch):
        for process in range(processes):
            share = positions[first : first + batch][process::processes]
            seen.update(zip(share, rows(stream, share), strict=True))

    assert [seen[position] for position in positions] == rows(stream, positions)
    assert sorted(seen.values()) == [
        (number, row) for number, size in enumerate(sizes) for row in range(size)
    ]


@seeded
@given(weights=st.lists(st.floats(0.01, 100), min_size=2, max_size=6), start=st.integers(0, 10**15))
def test_any_stretch_has_each_source_in_its_share(weights, start):
    owners = [owner for owner, _ in rows(stream_of([7] * len(weights), weights), range(start, start + 200))]
    assert np.bincount(owners, minlength=len(weights)) == pytest.approx(
        200 * np.array(weights) / sum(weights), abs=3
    )


def test_a_weighted_source_is_used_up_before_it_repeats():
    small = [row for owner, row in rows(stream_of([10, 500], [3, 1]), range(40)) if owner == 0]
    assert [sorted(small[at : at + 10]) for at in (0, 10, 20)] == [list(range(10))] * 3


def test_each_epoch_and_seed_has_its_own_order():
    orders = [rows(stream_of([50], seed=seed), range(at, at + 50)) for seed in (0, 1) for at in (0, 50)]
    assert len({tuple(order) for order in orders}) == 4


@pytest.mark.parametrize("size", [WINDOW_ROWS, WINDOW_ROWS + 1, 3 * WINDOW_ROWS + 77])
def test_a_source_of_several_windows_is_permuted(size):
    assert np.array_equal(np.sort(shuffled(np.arange(size, 2 * size), size, "0/0")), np.arange(size))


def test_a_large_source_is_read_in_blocks_from_all_over():
    size = 300 * WINDOW_ROWS
    window = np.sort(shuffled(np.arange(WINDOW_ROWS), size, "0/0"))
    assert (np.diff(window) > 1).sum() <= WINDOW_ROWS // BLOCK_ROWS
    assert len(set(shuffled(np.arange(512), size, "0/0") * 10 // size)) == 10


def test_the_order_that_stopped_runs_rely_on_is_unchanged():
    assert shuffled(np.array([0, 1, 2, 10**7, 10**13]), 9_720_000, "0/0").tolist() == [
        6258289,
        825345,
        7539365,
        5485767,
        6890398,
    ]
    assert rows(stream_of([5, 9, 3], [1, 2, 0.5], seed=7), range(6)) == [
        (1, 7),
        (0, 3),
        (1, 4),
        (2, 2),
        (1, 0),
        (0, 2),
    ]
