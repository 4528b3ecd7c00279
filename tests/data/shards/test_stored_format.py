"""A folder written by the first release. Every later one must read the same rows from it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from samestep import InputError, load_recipe
from samestep.data.corpus import open_corpus

FIXTURE = Path(__file__).parents[2] / "fixtures" / "shards-v1"


def opened(folder):
    return open_corpus(load_recipe({"seed": 3, "data": {"train": [str(folder)], "seq_len": 16}}))


def test_version_1_opens_with_the_same_rows_in_the_same_order():
    corpus = opened(FIXTURE)
    rows = corpus.train.read(np.array([0, 1, 2, 3, 100, 10**9])).input_ids

    assert corpus.train.rows_per_epoch == 27
    assert [corpus.tokenizer.decode(row) for row in rows.tolist()] == [
        " river is low en",
        "hen fog comes do",
        "id nothing, and ",
        "bicycles and bee",
        "hen fog comes do",
        "nted on a door t",
    ]
    assert (
        corpus.tokenizer.decode(corpus.val[0].read(np.array([1])).input_ids[0].tolist()) == "s at six, and ag"
    )
    assert corpus.fingerprint == "cc6780cda259fcdb8cb459e33775b03a"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def test_a_later_version_asks_for_an_upgrade(copy):
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps({**manifest, "format_version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        opened(copy)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "train_000001.npy").unlink(), "train_000001.npy: this shard is missing"),
        (lambda folder: np.save(folder / "train_000001.npy", np.ones(200, "u2")), "not those that manifest"),
        (lambda folder: np.save(folder / "stray.npy", np.ones(200, "u2")), "stray.npy: not in"),
        (lambda folder: (folder / "manifest.json").write_text(""), "manifest.json: damaged"),
        (lambda folder: shutil.rmtree(folder / "tokenizer"), "tokenizer: missing"),
    ],
)
def test_a_folder_that_differs_from_its_manifest_is_refused(copy, damage, message):
    damage(copy)
    with pytest.raises(InputError, match=message):
        opened(copy)
