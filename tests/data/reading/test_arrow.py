import gzip
import io

import pyarrow
import pytest
from pyarrow import ipc

from samestep.data.reading import arrow_records, find_files, read_documents, read_records
from samestep.data.sources import document_splits
from samestep.errors import InputError

RECORDS = [{"text": f"é {n:03}", "messages": [{"role": "user", "content": str(n)}]} for n in range(150)]


def arrow(table=None, writer=ipc.new_stream, **options):
    table = pyarrow.Table.from_pylist(RECORDS) if table is None else table
    with writer(out := io.BytesIO(), table.schema, options=ipc.IpcWriteOptions(**options)) as opened:
        opened.write_table(table, max_chunksize=100)
    return out.getvalue()


def fields(path):
    return [record.fields for file in find_files(path) for record in read_records(file)]


SAVED = {
    "stream.arrow": arrow(),
    "file.ARROW": arrow(writer=ipc.new_file),
    "a.feather": arrow(writer=ipc.new_file, compression="zstd"),
    "a.arrow.gz": gzip.compress(arrow()),
    "no-suffix": arrow(),
    "joined.arrow": b"".join(arrow(pyarrow.Table.from_pylist(part)) for part in (RECORDS[:9], RECORDS[9:])),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_arrow_file_gives_its_records(write, name):
    path = write(name, SAVED[name])
    assert fields(path) == RECORDS
    assert list(read_documents(path)) == [[record["text"]] for record in RECORDS]
    assert list(read_records(path))[-1].where == f"{path}, row 150"


@pytest.mark.parametrize("name", ["stream.arrow", "file.ARROW"])
def test_a_file_cut_short_is_refused_even_between_two_batches(write, name):
    for length in range(0, len(SAVED[name]), 8):
        with pytest.raises(InputError, match="not a whole Arrow file"):
            fields(write(name, SAVED[name][:length]))


CELL = "é" * 600
LARGE = {
    "text": pyarrow.array(["a", CELL * 2]),
    "view": pyarrow.array(["a", CELL * 2], pyarrow.string_view()),
    "binary": pyarrow.array([b"a", CELL.encode()]),
    "nested": pyarrow.array([[{"content": "a"}], [{"content": CELL}] * 2]),
    "map": pyarrow.array([[("a", "a")], [(CELL, CELL)]], pyarrow.map_(pyarrow.string(), pyarrow.string())),
    "dictionary": pyarrow.array(["a", CELL * 2]).dictionary_encode(),
    "numbers": pyarrow.array([[1], [1] * 1200]),
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_record_is_measured_at_every_depth(write, monkeypatch, kind):
    path = write("a.arrow", arrow(pyarrow.table({"a": LARGE[kind]})))
    monkeypatch.setattr(arrow_records, "MAX_RECORD_CHARS", 1200)
    assert [record["a"] for record in fields(path)] == LARGE[kind].to_pylist()

    monkeypatch.setattr(arrow_records, "MAX_RECORD_CHARS", 1199)
    with pytest.raises(InputError, match="row 2: a record of over"):
        fields(path)


def test_a_saved_data_set_gives_its_splits_and_not_what_was_cached_beside_them(tmp_path):
    import datasets

    parts = {"test": RECORDS[:5], "train": RECORDS[5:140], "validation": RECORDS[140:]}
    whole = datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in parts.items()})
    whole.save_to_disk(folder := tmp_path / "saved", num_shards={"test": 1, "train": 2, "validation": 1})
    datasets.load_from_disk(folder).map(lambda record: {"text": "mapped"})
    assert list(folder.glob("train/cache-*.arrow"))

    assert fields(folder) == RECORDS
    assert document_splits(find_files(folder)) == ["test", "train", "train", "val"]
    assert fields(folder / "train") == fields(folder / "train" / "*") == parts["train"]

    next(folder.glob("train/data-00001*")).unlink()
    with pytest.raises(InputError, match=r"data-00001-of-00002\.arrow: missing"):
        find_files(folder)


def test_values_that_datasets_stores_as_json_come_back_as_they_were(tmp_path):
    import datasets

    if not hasattr(datasets, "Json"):
        pytest.skip("this version of datasets has no such type")
    records = [{"messages": [{"content": "Hi"}, {"content": [{"text": "007"}]}], "tools": {"a": 1}}]
    features = datasets.Features({"messages": [{"content": datasets.Json()}], "tools": datasets.Json()})
    datasets.Dataset.from_list(records, features=features).save_to_disk(tmp_path)

    assert fields(tmp_path) == records


def test_a_batch_may_have_only_empty_lists_of_json(write):
    kind = pyarrow.list_(pyarrow.json_())
    items = pyarrow.array(['{"a": 1}'], pyarrow.json_())
    tools = pyarrow.ListArray.from_arrays([0] * 101 + [1], items, kind)

    assert fields(write("a.arrow", arrow(pyarrow.table({"tools": tools})))) == [
        *[{"tools": []}] * 100,
        {"tools": [{"a": 1}]},
    ]
