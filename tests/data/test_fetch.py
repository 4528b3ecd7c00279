"""Public corpora, with local files in place of every download."""

import hashlib
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from samestep import InputError, load_recipe
from samestep.data import fetch
from samestep.data.corpus import open_corpus
from samestep.data.prepare import batches, command, inputs, writing
from samestep.data.tokenizers import load_tokenizer

SCRIPTS = Path(__file__).parents[2] / "dataset"
PAGES = [f"Lesson {number}. " * 20 for number in range(100)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fetch, "SHAKESPEARE_URL", (tmp_path / "served.txt").as_uri())


@pytest.fixture
def hub(monkeypatch):
    """Serves PAGES as FineWeb-Edu, breaking off once. Holds the `skip` of each request."""
    requests = []

    def documents(source, skip):
        assert (source.hub, source.name) == ("HuggingFaceFW/fineweb-edu", "sample-10BT")
        requests.append(skip)
        for number, page in enumerate(PAGES[skip:], skip):
            if number == 80 and len(requests) == 1:
                raise InputError("connection lost")
            yield [page]

    monkeypatch.setattr(inputs, "hub_documents", documents)
    monkeypatch.setattr(inputs, "hub_identity", lambda source: "commit")
    monkeypatch.setattr(command, "load_tokenizer", lambda name: load_tokenizer("bytes"))
    monkeypatch.setattr(command, "usable_cores", lambda: 1)
    monkeypatch.setattr(fetch, "FINEWEB_EDU_VAL_TOKENS", 500)
    monkeypatch.setattr(batches, "BATCH_CHARACTERS", 1000)
    monkeypatch.setattr(writing, "SECONDS_BETWEEN_SAVES", 0)
    return requests


def opened(name, path):
    data = {"train": [{"path": path, "fetch": name}], "seq_len": 8, "shuffle": False}
    return open_corpus(load_recipe({"tokenizer": "bytes", "data": data}))


def script(monkeypatch, name):
    monkeypatch.setattr(sys, "argv", [name])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")
    return ended.value.code


def test_a_recipe_finishes_what_the_fineweb_script_began(monkeypatch, hub):
    assert script(monkeypatch, "fineweb_edu.py") == 2
    corpus = opened("fineweb-edu", "edu_fineweb10B")
    assert hub[0] == 0 < hub[1]

    expected = [
        token for page in PAGES for token in [corpus.tokenizer.separator, *corpus.tokenizer.encode(page)]
    ]
    assert np.load("edu_fineweb10B/val_000000.npy").tolist() == expected[:500]
    assert np.load("edu_fineweb10B/train_000000.npy").tolist() == expected[500:]
    opened("fineweb-edu", "edu_fineweb10B")
    assert len(hub) == 2


def test_build_nanogpts_folder_is_used_as_it_is(hub):
    Path("edu_fineweb10B").mkdir()
    np.save("edu_fineweb10B/edufineweb_val_000000.npy", np.arange(50, dtype=np.uint16))
    np.save("edu_fineweb10B/edufineweb_train_000001.npy", np.arange(81, dtype=np.uint16))
    assert opened("fineweb-edu", "edu_fineweb10B").train.rows_per_epoch == 10
    assert not hub


def test_shakespeare_is_downloaded_once_and_only_if_it_is_whole(monkeypatch):
    with pytest.raises(InputError, match="cannot download"):
        opened("tiny-shakespeare", "data/tinyshakespeare.txt")

    text = b"To be, or not to be. " * 100
    monkeypatch.setattr(fetch, "SHAKESPEARE_SHA256", hashlib.sha256(text).hexdigest())
    Path("served.txt").write_bytes(text[:-1])
    assert script(monkeypatch, "tiny_shakespeare.py") == 2
    assert not Path("data/tinyshakespeare.txt").exists()

    Path("served.txt").write_bytes(text)
    assert script(monkeypatch, "tiny_shakespeare.py") == 0
    Path("served.txt").unlink()
    assert opened("tiny-shakespeare", "data/tinyshakespeare.txt").train.rows_per_epoch


def test_pydoc_needs_no_network():
    assert opened("pydoc", "data/pydoc.txt").train.rows_per_epoch > 10_000


def test_an_unknown_corpus_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean fineweb-edu"):
        opened("fineweb", "x")
