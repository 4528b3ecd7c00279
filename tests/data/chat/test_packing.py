import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.data.chat.packing import pack


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(1, 96).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(1, n), max_size=80))))
def test_every_example_is_in_one_row_and_no_two_rows_could_be_one(case):
    seq_len, lengths = case
    rows = pack(lengths, seq_len)

    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    loads = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(0 < load <= seq_len for load in loads)
    assert len(loads) < 2 or loads[0] + loads[1] > seq_len


@pytest.mark.parametrize(
    ("seq_len", "shortest", "longest"), [(128, 20, 50), (256, 40, 110), (512, 60, 90), (2048, 20, 900)]
)
def test_short_examples_fill_rows_to_98_percent(seq_len, shortest, longest):
    draw = random.Random(0)
    lengths = [draw.randint(shortest, longest) for _ in range(10_000)]

    assert sum(lengths) / (len(pack(lengths, seq_len)) * seq_len) >= 0.98


def test_a_row_is_filled_exactly_where_longest_first_would_leave_a_gap():
    assert len(pack([5, 4, 4, 3, 2, 2], 10)) == 2
