"""Other trainers' shards, written here as their own writers do."""

import gzip
import io
import pickle
import struct
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.data.shards.folder import open_shards
from samestep.data.shards.formats import read_header
from samestep.data.shards.tokens import Tokens
from samestep.data.sources import named_splits
from samestep.data.text.rows import TextRows
from samestep.errors import InputError
from tests.fuzzing import byte_edits, edited

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def npy(stem, ids, dtype="<u2"):
    np.save(stem.with_suffix(".npy"), np.array(ids, dtype))
    return stem.with_suffix(".npy")


def bare(stem, ids, dtype="<u2", header=b""):
    stem.with_suffix(".bin").write_bytes(header + np.array(ids, dtype).tobytes())
    return stem.with_suffix(".bin")


def llmc(stem, ids, dtype="<u2", magic=20240520, version=1):
    return bare(stem, ids, dtype, np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes())


def megatron(stem, ids, dtype="<u2", code=8):
    lengths = np.array([len(part) for part in np.array_split(ids, 3)], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4)
    tables = lengths.tobytes() + offsets.tobytes() + np.arange(4, dtype="<i8").tobytes()
    stem.with_suffix(".idx").write_bytes(header + tables)
    return bare(stem, ids, dtype)


def litgpt(stem, ids, dtype="<u2", code=8, version=1):
    return bare(stem, ids, dtype, b"LITPKDS" + struct.pack("<QBQ", version, code, len(ids)))


NARROW = [npy, bare, llmc, megatron, litgpt]
WIDE = [
    lambda stem, ids: npy(stem, ids, "<i8"),
    lambda stem, ids: npy(stem, ids, ">u4"),
    lambda stem, ids: llmc(stem, ids, "<u4", 20240801, 7),
    lambda stem, ids: megatron(stem, ids, "<i4", 4),
    lambda stem, ids: megatron(stem, ids, "<i8", 5),
    lambda stem, ids: litgpt(stem, ids, "<i4", 4),
]


@seeded
@given(
    shards=st.lists(
        st.tuples(st.sampled_from(NARROW + WIDE), st.integers(1, 50) | st.integers(2000, 5000)),
        min_size=1,
        max_size=5,
    ),
    seq_len=st.integers(1, 200),
    cut=st.floats(0, 0.9),
)
def test_rows_are_slices_of_the_joined_shards(shards, seq_len, cut):
    draw = np.random.default_rng(seq_len)
    arrays = [draw.integers(0, 200_000 if write in WIDE else 65_536, size) for write, size in shards]
    joined = np.concatenate(arrays)
    start = int(cut * len(joined))
    count = (len(joined) - start - 1) // seq_len

    with tempfile.TemporaryDirectory() as folder:
        paths = [write(Path(folder, f"s{n}"), arrays[n]) for n, (write, _) in enumerate(shards)]
        tokens = Tokens.of(open_shards(paths).shards)
        assert np.array_equal(tokens.cut(0, start).read([0], start)[0], joined[:start])
        if count:
            source = TextRows("", tokens.cut(start, len(joined)), seq_len)
            chosen = np.append(draw.integers(0, count, 50), count - 1)
            rows, at = source.read(chosen), start + chosen[:, None] * seq_len + np.arange(seq_len)
            assert len(source) == count
            assert np.array_equal(rows.input_ids, joined[at])
            assert np.array_equal(rows.targets, joined[at + 1])


@seeded
@given(write=st.sampled_from([npy, llmc, megatron, litgpt, *WIDE]), kept=st.floats(0, 0.999))
def test_a_shard_cut_short_anywhere_is_refused(write, kept):
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, "cut"), np.arange(300))
        content = path.read_bytes()
        length = int(kept * len(content))
        path.write_bytes(content[: length if length == 0 else max(length, 7)])
        with pytest.raises(InputError, match="cut"):
            open_shards([path])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda stem: npy(stem, [1.0, 2.0], "f4"), "float32"),
        (lambda stem: megatron(stem, np.arange(9), "<f4", 7), "float32"),
        (lambda stem: npy(stem, []), "empty"),
        (lambda stem: bare(stem, []), "empty"),
        (lambda stem: bare(stem, [1, 2, 3], "u1"), "truncated"),
        (lambda stem: npy(stem, [[1, 2], [3, 4]]), "shape"),
        (lambda stem: npy(stem, [1, -100], "i4"), "negative"),
        (lambda stem: npy(stem, [{}], object), "object"),
        (lambda stem: llmc(stem, [1, 2], magic=20240522), "evaluation file"),
        (lambda stem: llmc(stem, [1, 2], version=9), "version 9"),
        (lambda stem: litgpt(stem, [1, 2], version=2), "not a LitGPT chunk of version 1"),
        (lambda stem: bare(stem, range(500), "<u4"), "wider than 16 bits"),
        (lambda stem: bare(stem, [], header=b"version https://git-lfs.github.com/spec/v1\n" * 4), "text"),
        (lambda stem: stem.with_suffix(".bin"), "missing"),
    ],
)
def test_what_is_no_shard_is_refused_by_name(tmp_path, write, message):
    with pytest.raises(InputError, match=rf"bad\.(npy|bin): .*{message}"):
        open_shards([write(tmp_path / "bad")])


IDS = np.arange(1000, 1512, dtype="<u2").tobytes()


def zipped():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("data/0", IDS)
    return out.getvalue()


FOREIGN = {
    "a name": (b"TOKENS\0\1" + IDS, "header"),
    "a name and a version": (b"toks" + struct.pack("<I", 2) + IDS, "header"),
    "a count": (struct.pack("<I", 512) + IDS, "header"),
    "a long count": (struct.pack("<Q", 512) + IDS, "header"),
    "a count of bytes": (struct.pack("<IQI", 0xC0DEC0DE, 1024, 7) + IDS, "header"),
    "a fork of llm.c": (np.array([278895051, 1, 512] + [0] * 253, "<i4").tobytes() + IDS, "header"),
    "litdata": (struct.pack("<4I", 2, 16, 528, 1040) + IDS, "header"),
    "gzip": (gzip.compress(IDS, mtime=0), "compressed"),
    "torch": (zipped(), "torch.save"),
    "pickle": (pickle.dumps(list(range(512)), 4), "pickle"),
    "safetensors": (safetensors.numpy.save({"ids": np.arange(512, dtype="<u2")}), "another kind"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_header_of_another_format_is_never_read_as_tokens(tmp_path, name):
    content, message = FOREIGN[name]
    with pytest.raises(InputError, match=message):
        open_shards([bare(tmp_path / "a", [], header=content)])


def test_bare_ids_are_not_taken_for_a_header(tmp_path):
    draw = np.random.default_rng(0)
    for vocabulary in [65, 257, 50257] * 100:
        ids = draw.zipf(1.2, draw.integers(1, 3000)) * 7 % vocabulary
        assert read_header(bare(tmp_path / "a", ids)).tokens == len(ids)


@settings(seeded, max_examples=200)
@given(write=st.sampled_from(NARROW + WIDE), of_index=st.booleans(), edits=byte_edits(within=130))
def test_any_header_gives_a_shard_or_a_refusal(write, of_index, edits):
    with tempfile.TemporaryDirectory() as folder, suppress(InputError):
        path = write(Path(folder, "a"), np.arange(300))
        target = index if of_index and (index := path.with_suffix(".idx")).exists() else path
        target.write_bytes(edited(target.read_bytes(), edits))

        tokens = Tokens.of(open_shards([path]).shards)
        assert tokens.read([0], len(tokens)).min() >= 0


def test_a_shard_replaced_during_a_run_is_noticed_but_a_touched_one_is_not(tmp_path):
    path = npy(tmp_path / "a", [1, 2, 3, 4])
    tokens = Tokens.of(open_shards([path]).shards)
    path.touch()
    assert tokens.read([0], 4).tolist() == [[1, 2, 3, 4]]

    npy(tmp_path / "b", [4, 3, 2, 1]).replace(path)
    with pytest.raises(InputError, match="changed"):
        tokens.read([0], 4)


def test_a_meta_pickle_cannot_call_anything(tmp_path):
    class Calls:
        def __reduce__(self):
            return Path.touch, (tmp_path / "called",)

    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": Calls()}))
    with pytest.raises(InputError, match=r"meta\.pkl"):
        open_shards([bare(tmp_path / "train", [1, 2])])
    assert not (tmp_path / "called").exists()


def test_a_split_is_a_whole_word():
    names = {
        "train_interval.npy": "train",
        "edufineweb_val_000000.npy": "val",
        "evaluation.bin": None,
        "Validation-0.npy": "val",
        "val/train_000000.npy": "val",
        "train/val_000000.npy": "val",
        "latest.bin": None,
    }
    assert named_splits([Path("/test/val", name) for name in names]) == list(names.values())
