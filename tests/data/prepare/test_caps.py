"""Inputs far larger than the memory that the command is given."""

import subprocess
import sys

import numpy as np
import pytest
import zstandard

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on a process's data")

CAP_MIB = 256


def prepare_under_caps(path, out):
    words = [
        sys.executable,
        "-m",
        "samestep",
        "prepare",
        path,
        "--out",
        out,
        "--tokenizer=bytes",
        "--workers=1",
    ]
    capped = ["bash", "-c", f'ulimit -d {CAP_MIB << 10} -t 120; exec "$@"', "capped", *words]
    return subprocess.run(capped, capture_output=True, text=True, check=False)


def write_packed(path, start, mebibyte, count, end=b""):
    path.write_bytes(
        zstandard.compress(start) + zstandard.compress(mebibyte) * count + zstandard.compress(end)
    )
    return path


@pytest.mark.parametrize("name", ["a.txt.zst", "a.json.zst"])
def test_a_line_longer_than_the_memory_is_prepared(tmp_path, name):
    record, count = b'{"text": "' + b"word " * 13_104 + b'end"},', CAP_MIB + 32
    assert len(record) == 1 << 16
    path = write_packed(tmp_path / name, b"[", record * 16, count, b'{"text": "last"}]')

    done = prepare_under_caps(path, tmp_path / "out")
    assert done.returncode == 0, done.stderr
    shards = list((tmp_path / "out").glob("*.npy"))
    tokens = sum(len(np.load(shard, mmap_mode="r")) for shard in shards)
    assert tokens == pytest.approx(count << 20, rel=1e-3)
    for shard in shards:
        shard.unlink()


def test_a_record_of_ten_gigabytes_is_refused_at_once(tmp_path):
    path = write_packed(tmp_path / "a.jsonl.zst", b'{"text": "', b"a" * (1 << 20), 10_000)
    done = prepare_under_caps(path, tmp_path / "out")
    assert done.returncode == 2, done.stderr
    assert "a record of over 67,108,864 characters" in done.stderr
