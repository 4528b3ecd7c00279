"""Small Parquet files that stand for a great deal."""

import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from samestep.config.data import Source
from samestep.data.reading import arrow_records, hub_records, read_records
from samestep.errors import InputError

READER = """
import sys, pyarrow
from samestep.data.reading import read_records
from samestep.errors import InputError
for path in sys.argv[1:]:
    try:
        sum(1 for _ in read_records(path))
    except InputError as error:
        print(error)
print(pyarrow.default_memory_pool().max_memory())
"""


def written(path, column, **options):
    table = pyarrow.table({"text": column})
    options |= {"compression": "zstd", "write_statistics": False, "store_schema": False}
    pyarrow.parquet.write_table(table, path, **options)
    return path


def test_oversized_cells_are_refused_in_little_memory(tmp_path):
    cell = pyarrow.array(["a" * 70_000_000])
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 64, cell)
    messages = pyarrow.ListArray.from_arrays(
        [0, 64], pyarrow.StructArray.from_arrays([repeated], ["content"])
    )
    paths = [
        written(tmp_path / "plain.parquet", pyarrow.chunked_array([cell] * 4), use_dictionary=False),
        written(tmp_path / "dictionary.parquet", repeated),
        written(tmp_path / "nested.parquet", messages),
    ]

    done = subprocess.run([sys.executable, "-c", READER, *paths], capture_output=True, text=True, check=True)

    *refusals, peak = done.stdout.splitlines()
    assert ["a record of over 67,108,864 characters" in line for line in refusals] == [True] * 3
    assert int(peak) < 500_000_000


def test_padding_among_small_rows_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_records, "_LARGEST_PADDING_BYTES", 1_000_000)
    cells = ["b"] * 100 + ["a" * 2_000_000]
    with pytest.raises(InputError, match="rows 1 to 101: these take little room"):
        next(read_records(written(tmp_path / "a.parquet", cells)))


@pytest.mark.parametrize("nested", [False, True])
def test_large_cells_within_the_limit_arrive_whole_and_in_order(tmp_path, monkeypatch, nested):
    monkeypatch.setattr(arrow_records, "_BATCH_BYTES", 250_000)
    cells = [letter * 100_000 for letter in "abacabaa"] + [None]
    column = [[{"content": cell}] * 3 for cell in cells] if nested else cells
    path = written(tmp_path / "a.parquet", column, row_group_size=4)
    assert [record.fields["text"] for record in read_records(path)] == column


def test_a_hub_data_set_has_the_same_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_records, "MAX_RECORD_CHARS", 100)
    written(tmp_path / "train.parquet", [[{"content": "a"}], [{"content": "a" * 101}]])

    records = hub_records(Source(hub=str(tmp_path)))
    assert next(records).fields == {"text": [{"content": "a"}]}
    with pytest.raises(InputError, match="row 2: a record of over"):
        next(records)
