"""From a recipe to rows of text."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from samestep import InputError, load_recipe
from samestep.data.corpus import open_corpus
from samestep.data.prepare import prepare, preparing
from samestep.data.rows import IGNORE
from samestep.data.shards import shard


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))


def opened(train, tokenizer="bytes", seed=0, **data):
    data = {"train": train, "seq_len": 8, "shuffle": False, **data}
    return open_corpus(load_recipe({"tokenizer": tokenizer, "seed": seed, "data": data}))


def inputs(source):
    rows = source.read(np.arange(getattr(source, "rows_per_epoch", None) or len(source)))
    return rows.input_ids[rows.targets != IGNORE].tolist()


def save(name, size, seed=0, top=256):
    Path(name).parent.mkdir(exist_ok=True)
    np.save(name, ids := np.random.default_rng(seed).integers(0, top, size, np.uint16))
    return ids.tolist()


def text(name, word="alpha", count=300):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(" ".join(f"{word}{number}" for number in range(count)))
    return name


@pytest.mark.parametrize("train", ["s", "s/*.npy", ["s/t_1.npy", "s/t_2.npy", "s/t_10.npy"]])
def test_no_token_is_lost_at_the_end_of_a_shard(train):
    joined = save("s/t_1.npy", 1000) + save("s/t_2.npy", 37, 1) + save("s/t_10.npy", 5, 2)
    assert inputs(opened(train, val_fraction=0).train) == joined[:1040]

    rows = opened(train, val_fraction=0, shuffle=True).train.read(np.arange(130, 260)).input_ids.tolist()
    assert sorted(rows) == sorted(joined[at : at + 8] for at in range(0, 1040, 8))


def test_a_folder_gives_its_own_validation_shards():
    val, train = save("s/edufineweb_val_000000.npy", 81), save("s/edufineweb_train_000001.npy", 161, 1)
    save("s/edufineweb_test_000000.npy", 50, 2)
    for corpus in (opened("s"), opened("s", val="s")):
        assert (inputs(corpus.train), inputs(corpus.val[0])) == (train[:-1], val[:-1])


def test_each_source_holds_out_its_own_tail():
    first, second = save("a/x.npy", 1000), save("b/x.npy", 50, 1)
    corpus = opened(["a/x.npy", "b/x.npy"], val_fraction=0.1)
    assert inputs(corpus.train) == (first[:900] + second[:45])[:944]
    assert {val.name: inputs(val) for val in corpus.val} == {"x": first[900:996], "x-2": second[45:49]}


def test_weights_are_shares_of_the_rows():
    save("big.npy", 5000), save("small.npy", 100, 1)
    names = opened(["big.npy", {"path": "small.npy", "weight": 3}]).train.source_names(np.arange(400))
    assert (names.count("big"), names.count("small")) == (100, 300)


def test_chars_gives_nanogpts_split_of_shakespeare(samples):
    whole = (samples / "tinyshakespeare.txt").read_text()
    index = {character: number for number, character in enumerate(sorted(set(whole)))}
    ids, edge = [index[character] for character in whole], int(len(whole) * 0.9)

    corpus = opened(str(samples / "tinyshakespeare.txt"), "chars", val_fraction=0.1, seq_len=64)
    assert corpus.tokenizer.vocab_size == 65
    assert inputs(corpus.train) == ids[: (edge - 1) // 64 * 64]
    assert inputs(corpus.val[0]) == ids[edge:][: (len(ids) - edge - 1) // 64 * 64]


@pytest.mark.parametrize("tokenizer", [None, "chars"])
def test_a_nanogpt_folder_brings_its_alphabet(tokenizer):
    Path("s").mkdir()
    for split, ids in [("train", [2, 1, 0] * 9), ("val", [0, 1] * 9)]:
        np.array(ids, np.uint16).tofile(f"s/{split}.bin")
    Path("s/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("tac"))}))
    text("s/input.txt")

    corpus = opened("s", tokenizer)
    assert corpus.tokenizer.decode(inputs(corpus.train)) == "cat" * 8


def test_names_divide_documents_only_when_all_files_have_a_split():
    text("set/train.txt"), text("set/valid.txt", "beta"), text("set/test.txt", "gamma")
    corpus = opened("set")
    train, val = (corpus.tokenizer.decode(inputs(rows)) for rows in (corpus.train, corpus.val[0]))
    assert "alpha298" in train and "beta" not in train and "gamma" not in train
    assert "beta0" in val and "alpha" not in val

    text("set/notes.txt", "delta")
    assert "gamma" in corpus.tokenizer.decode(inputs(opened("set").train))


def test_held_out_names_that_do_not_count_are_pointed_out(capsys):
    text("code/parser.py"), text("code/test_parser.py", "beta")
    opened("code")
    assert "warning" not in capsys.readouterr().err

    text("set/train.txt"), text("set/dev.txt", "beta"), text("set/test.txt", "gamma")
    opened("set")
    warning = capsys.readouterr().err
    assert "test.txt is not held out" in warning and "dev.txt" in warning


def test_training_and_validation_never_overlap():
    text("docs/a.txt"), text("docs/b.txt", "beta"), save("s/0.npy", 500), save("s/1.npy", 500, 1)
    shutil.copy("docs/a.txt", "copy.txt"), shutil.copy("s/0.npy", "copy.npy")
    prepare("docs", "ready", tokenizer="bytes", shard_tokens=1000)
    for train, val in [
        ("docs/a.txt", "docs/a.txt"),
        ("docs", "copy.txt"),
        ("ready", "copy.txt"),
        ("s", "copy.npy"),
        (["s", "copy.npy"], []),
        (["docs", "copy.txt"], []),
    ]:
        with pytest.raises(InputError, match="gives to validation"):
            opened(train, val=val)

    assert opened("ready/train_000000.npy", val="ready/train_000001.npy").val
    assert opened(["docs", "docs"]).val


def test_the_fingerprint_follows_content_and_not_paths():
    base = opened(text("a.txt")).fingerprint
    assert opened(text("elsewhere/b.txt"), seed=5).fingerprint == base
    prepare("a.txt", "ready", tokenizer="bytes")
    assert opened("ready").fingerprint == opened("ready", None).fingerprint == base

    changes = [{"seq_len": 4}, {"shuffle": True}, {"val_fraction": 0.5}, {"tokenizer": "chars"}]
    assert len({base, *(opened("a.txt", **change).fingerprint for change in changes)}) == 5


@pytest.mark.parametrize("count", [300, 40_000])
def test_the_cache_is_reused_until_the_text_changes(monkeypatch, count):
    first = opened(text("a.txt", "alpha", count))
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "write_shards", None)
        assert opened("a.txt").fingerprint == first.fingerprint

    before = Path("a.txt").stat()
    text("a.txt", "omega", count)
    os.utime("a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    second = opened("a.txt")
    assert "omega" in second.tokenizer.decode(second.train.read(np.array([0])).input_ids[0].tolist())


def test_a_damaged_cache_is_made_again():
    before = inputs(opened(text("a.txt")).train)
    next(Path("cache").rglob("train_*.npy")).unlink()
    assert inputs(opened("a.txt").train) == before


def test_ranks_that_start_together_agree_and_a_bad_line_ends_them_all():
    def start(path):
        recipe = {"tokenizer": "bytes", "data": {"train": [path], "seq_len": 8}}
        code = (
            "from samestep import load_recipe; from samestep.data.corpus import open_corpus; "
            f"print(open_corpus(load_recipe({recipe})).fingerprint)"
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        ranks = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(2)]
        return [rank.communicate(timeout=120)[0].splitlines()[-1] for rank in ranks]

    lines = json.dumps({"text": "word " * 200}) + "\n"
    Path("good.jsonl").write_text(lines * 500)
    assert start("good.jsonl") == [opened("good.jsonl", shuffle=True).fingerprint] * 2
    Path("bad.jsonl").write_text(lines * 500 + "{oops\n" + lines)
    assert all("bad.jsonl" in line and "501" in line for line in start("bad.jsonl"))


def test_a_later_start_reads_only_the_rows_it_is_asked_for(monkeypatch):
    with Path("huge.bin").open("wb") as file:
        file.truncate(200_000_000)
    opened("huge.bin")

    monkeypatch.setattr(shard, "scan", None)
    tracemalloc.start()
    opened("huge.bin", shuffle=True).train.read(np.arange(10**14, 10**14 + 64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_a_gap_in_the_numbers_of_shards_is_pointed_out():
    save("s/train_1.npy", 100), save("s/train_3.npy", 100, 1)
    assert any("numbered 2" in note for note in opened("s").notes)


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        ([], {}, "data.train"),
        ("absent.npy", {}, "absent.npy"),
        ("empty.txt", {}, "empty.txt"),
        ("wide.npy", {}, "beyond the vocabulary"),
        ("wide.npy", {"tokenizer": "chars"}, "raw text"),
        ("letters", {}, "not the tokenizer that made"),
        ("a.txt", {"seq_len": 4096}, "lower data.seq_len"),
        ("mixed", {}, "more documents than token shards"),
        ("held", {}, "only validation"),
        ([{"path": "a.txt", "fields": {"output": "x"}}], {}, "chat"),
    ],
)
def test_bad_data_is_refused(train, options, message):
    Path("empty.txt").touch()
    save("wide.npy", 100, top=5000), save("held/val_0.npy", 100), text("a.txt")
    save("mixed/stray.npy", 100), text("mixed/book.txt")
    if train == "letters":
        prepare("a.txt", "letters", tokenizer="chars")
    with pytest.raises(InputError, match=message):
        opened(train, **options)
