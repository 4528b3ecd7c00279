"""Public corpora, with local files in place of every download."""

import hashlib
import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from samestep import InputError, load_recipe
from samestep.cli import main
from samestep.data import fetch
from samestep.data.corpus import open_corpus
from samestep.data.prepare import preparing, writing
from samestep.data.tokenizers import load_tokenizer
from tests.data.prepare.stand_in import parquet

SCRIPTS = Path(__file__).parents[2] / "dataset"
PAGES = [f"Lesson {number}. " * 20 for number in range(100)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fetch, "SHAKESPEARE_URL", (tmp_path / "served.txt").as_uri())


@pytest.fixture
def hub(monkeypatch):
    """A folder laid out as FineWeb-Edu stands for it."""
    folder = Path("HuggingFaceFW/fineweb-edu")
    folder.mkdir(parents=True)
    (folder / "README.md").write_text(
        "---\nconfigs:\n- {config_name: sample-10BT, data_files: '*.parquet'}\n---"
    )
    (folder / "0.parquet").write_bytes(parquet(PAGES[:60]))
    (folder / "1.parquet").write_bytes(parquet(PAGES[60:]))

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("datasets").absolute())
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(preparing, "load_tokenizer", lambda name: load_tokenizer("bytes"))
    monkeypatch.setattr(preparing, "usable_cores", lambda: 1)
    monkeypatch.setattr(fetch, "FINEWEB_EDU_VAL_TOKENS", 500)


def press_ctrl_c(*arguments, **options):
    raise KeyboardInterrupt


def suggested(capsys):
    [line] = [line.strip() for line in capsys.readouterr().err.splitlines() if "samestep prepare" in line]
    return line


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def opened(name, path):
    data = {"train": [{"path": path, "fetch": name}], "seq_len": 8, "shuffle": False}
    return open_corpus(load_recipe({"tokenizer": "bytes", "data": data}))


def script(monkeypatch, name):
    monkeypatch.setattr(sys, "argv", [name])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")
    return ended.value.code


def test_a_recipe_finishes_what_the_fineweb_script_began(monkeypatch, hub, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(writing, "_manifest", press_ctrl_c)
        assert script(monkeypatch, "fineweb_edu.py") == 130

    monkeypatch.setattr(writing, "encoded", None)
    corpus = opened("fineweb-edu", "edu_fineweb10B")
    assert "continuing after" in capsys.readouterr().err

    expected = [
        token for page in PAGES for token in [corpus.tokenizer.separator, *corpus.tokenizer.encode(page)]
    ]
    assert np.load("edu_fineweb10B/val_000000.npy").tolist() == expected[:500]
    assert np.load("edu_fineweb10B/train_000000.npy").tolist() == expected[500:]
    opened("fineweb-edu", "edu_fineweb10B")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("word", ["plan", "train"])
def test_the_command_for_a_cheap_machine_comes_before_the_work(monkeypatch, capsys, word):
    monkeypatch.setattr(fetch, "prepare", press_ctrl_c)
    assert main([word, "gpt2-124m"]) == 130
    assert suggested(capsys) == (
        "samestep prepare hub:HuggingFaceFW/fineweb-edu --name=sample-10BT --val-tokens=100000000 "
        "--out=edu_fineweb10B"
    )


def test_that_command_makes_the_folder_that_the_recipe_would(hub, capsys):
    opened("fineweb-edu", "here/edu")
    assert main(shlex.split(suggested(capsys))[1:]) == 0
    assert contents("edu_fineweb10B") == contents("here/edu")


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ({"hub": "HuggingFaceFW/fineweb-edu", "name": "sample-10BT", "split": "train"}, "fineweb-edu-shards"),
        ({"path": "Jo's $pages/*.parquet", "field": "The body"}, "Jo's $pages-shards"),
    ],
)
def test_any_large_source_has_such_a_command(hub, monkeypatch, capsys, source, out):
    def fingerprint(source):
        return open_corpus(load_recipe({"tokenizer": "bytes", "data": {"train": [source]}})).fingerprint

    monkeypatch.setattr(preparing, "LARGE_BYTES", 1000)
    Path("Jo's $pages").mkdir()
    Path("Jo's $pages/a.parquet").write_bytes(parquet(PAGES, **{"The body": PAGES[::-1]}))
    expected = fingerprint(source)

    subprocess.run(
        ["sh", "-c", f"{suggested(capsys)} --workers=1"], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert fingerprint(out) == expected


def test_build_nanogpts_folder_is_used_as_it_is(monkeypatch):
    monkeypatch.setattr(fetch, "prepare", None)
    Path("edu_fineweb10B").mkdir()
    np.save("edu_fineweb10B/edufineweb_val_000000.npy", np.arange(50, dtype=np.uint16))
    np.save("edu_fineweb10B/edufineweb_train_000001.npy", np.arange(81, dtype=np.uint16))
    assert opened("fineweb-edu", "edu_fineweb10B").train.rows_per_epoch == 10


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
