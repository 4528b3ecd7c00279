"""Inputs of many files: read at the same time, and continued by file.

fixtures/unfinished-v1 is the work of release 0.1.0: two folders that were killed in the third of four files,
and the manifests that it gave those jobs when unbroken.
"""

import json
import random
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from samestep import InputError
from samestep.data import progress, workers
from samestep.data.prepare import parts, prepare, readers, writing
from samestep.data.reading.hub import REQUEST_BYTES
from samestep.data.tokenizers import load_tokenizer
from tests.data.prepare.stand_in import PREPARE, parquet, serving

FIXTURE = Path(__file__).parents[2] / "fixtures" / "unfinished-v1"
LINES = [path.read_bytes() for path in sorted((FIXTURE / "text").iterdir())]
TEXTS = [[json.loads(line)["text"] for line in lines.splitlines()] for lines in LINES]
OPTIONS = {"tokenizer": "bytes", "val_tokens": 100, "shard_tokens": 800}
FLAGS = ["--val-tokens=100", "--shard-tokens=800"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parts, "BATCH_CHARACTERS", 150)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_SAVES", 0)
    shutil.copytree(FIXTURE / "text", "text")


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 1)


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path) as server:
        server.files = {name(number): parquet(texts) for number, texts in enumerate(TEXTS)}
        yield server


def name(number):
    return f"data/train-{number}.parquet"


def require_texts(files):
    tokenizer = load_tokenizer("bytes")
    texts = [text for texts in files for text in texts if text]
    expected = [token for text in texts for token in [tokenizer.separator, *tokenizer.encode(text)]]

    shards = [*sorted(Path("out").glob("val_*")), *sorted(Path("out").glob("train_*"))]
    assert np.concatenate([np.load(shard) for shard in shards]).tolist() == expected
    assert json.loads(Path("out/manifest.json").read_text())["documents"] == len(texts)
    assert set(Path("out").iterdir()) == {*shards, Path("out/manifest.json"), Path("out/tokenizer")}


def require_released(kind):
    require_texts(TEXTS)
    assert Path("out/manifest.json").read_bytes() == (FIXTURE / f"{kind}-manifest.json").read_bytes()


def spools():
    return [json.loads(path.read_text()) for path in Path("out").glob(f"{readers.SPOOLS}/[!.]*/state.json")]


def interrupt(monkeypatch, owner, function, after, **options):
    """Run `prepare`, with Ctrl-C pressed after some calls of a function."""
    real, calls = getattr(owner, function), iter(range(after))

    def counted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, function, counted)
        prepare("text", "out", **OPTIONS, **options)


def test_readers_give_the_released_bytes(small_parts, monkeypatch):
    monkeypatch.setattr(readers, "PART_BYTES", 1)
    monkeypatch.setattr(writing, "encoded", None)  # this process tokenizes nothing
    monkeypatch.setattr(readers, "encoded", None)
    prepare("text", "out", workers=3, **OPTIONS)
    require_released("local")


def test_local_files_that_the_release_left_unfinished_go_on(capsys):
    shutil.copytree(FIXTURE / "local", "out")
    prepare("text", "out", workers=1, **OPTIONS)
    assert "continuing after" in capsys.readouterr().err
    require_released("local")


@pytest.mark.parametrize("after", range(0, 16, 3))
def test_a_stop_in_any_part_continues(small_parts, monkeypatch, after):
    interrupt(monkeypatch, workers, "_encode", after, workers=1)
    prepare("text", "out", workers=1, **OPTIONS)
    require_released("local")


@pytest.fixture
def read_ahead(small_parts, monkeypatch):
    """Two workers were stopped with their four spools full, in the middle of copying the first."""
    with monkeypatch.context() as patch:
        patch.setattr(readers, "PART_BYTES", 1)
        done_with = readers.ReaderPool.done_with
        patch.setattr(
            readers.ReaderPool,
            "done_with",
            lambda self, number: done_with(self, number) and sum(s["finished"] for s in spools()) == 4,
        )
        interrupt(monkeypatch, writing.ShardWriter, "append", 1, workers=2)


def test_only_what_changed_is_read_again(read_ahead, monkeypatch, capsys):
    with pytest.raises(InputError, match="val_tokens 100"):
        prepare("text", "out", tokenizer="bytes", shard_tokens=800)

    read, documents = [], parts.InputPart.documents
    monkeypatch.setattr(parts.InputPart, "documents", lambda *it: read.append(it[0].first) or documents(*it))
    Path("text/part-2.jsonl").write_bytes(LINES[0])
    prepare("text", "out", workers=1, **OPTIONS)

    assert read == [2]
    assert "has changed" in capsys.readouterr().err
    require_texts([*TEXTS[:2], TEXTS[0], TEXTS[3]])


def test_the_first_fault_is_reported_and_its_file_can_be_mended(small_parts, monkeypatch):
    monkeypatch.setattr(readers, "PART_BYTES", 1)
    Path("text/part-1.jsonl").write_bytes(LINES[1] + b"{oops\n" + LINES[1])
    Path("text/part-2.jsonl").write_bytes(b'{"text": 7}\n')
    with pytest.raises(InputError, match=r"part-1\.jsonl, line 13"):
        prepare("text", "out", workers=2, **OPTIONS)

    shutil.copytree(FIXTURE / "text", "text", dirs_exist_ok=True)
    prepare("text", "out", workers=1, **OPTIONS)
    require_released("local")


def test_a_file_that_changed_only_while_it_was_read_leaves_no_trace(monkeypatch):
    encode = workers._encode

    def edit(*arguments):
        Path("text/part-3.jsonl").write_bytes(LINES[0])
        return encode(*arguments)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed while it was being read"):
        patch.setattr(workers, "_encode", edit)
        prepare("text", "out", workers=1, **OPTIONS)

    Path("text/part-3.jsonl").write_bytes(LINES[3])
    prepare("text", "out", workers=1, **OPTIONS)
    require_released("local")


def test_validation_files_keep_their_split(small_parts, monkeypatch):
    monkeypatch.setattr(readers, "PART_BYTES", 1)
    for path, split in zip(sorted(Path("text").iterdir()), ["train", "val", "train", "test"], strict=True):
        path.rename(path.with_stem(f"{path.stem}-{split}"))
    done = prepare("text", "out", tokenizer="bytes", workers=2)

    assert done.val_tokens == sum(len(text.encode()) + 1 for text in TEXTS[1] if text)
    require_texts([TEXTS[1], TEXTS[0], TEXTS[2]])


def test_a_hub_folder_that_the_release_left_unfinished_goes_on(hub):
    shutil.copytree(FIXTURE / "hub", "out")
    assert "continuing after" in hub.prepare(*FLAGS, "--workers=1")
    require_released("hub")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_readers_go_on_from_where_the_release_stopped(hub, kind):
    if kind == "jsonl":
        hub.files = {f"data/train-{number}.jsonl": lines for number, lines in enumerate(LINES)}
    shutil.copytree(FIXTURE / "hub", "out")
    hub.prepare(*FLAGS, "--workers=2")
    require_released("hub")


@pytest.mark.slow
def test_hub_files_are_downloaded_at_the_same_time(hub):
    all_asked = threading.Barrier(len(TEXTS), timeout=300)
    hub.before_sending = lambda download: all_asked.wait()
    hub.prepare(*FLAGS, "--workers=4")

    assert not all_asked.broken
    assert sorted(download.file for download in hub.downloads) == sorted(hub.files)
    require_released("hub")


def kill_while_one_file_hangs(hub, hanging, workers):
    """With several workers, the kill comes once every other file is read."""

    def reached():
        asked = name(hanging) in {download.file for download in hub.downloads}
        saved = json.loads(Path("out/unfinished.json").read_text())["file"][0] if asked else None
        ahead = len(TEXTS) - 1 - hanging if workers > 1 else 0
        return saved == hanging and [spool["finished"] for spool in spools()] == [True] * ahead

    hub.before_sending = lambda download: download.file == name(hanging) and hub.closing.wait()
    hub.kill_when(reached, *FLAGS, f"--workers={workers}")
    hub.before_sending = lambda download: None
    hub.downloads.clear()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hanging", "before", "after", "again"), [(0, 2, 1, [0]), (2, 2, 2, [2]), (2, 1, 2, [2, 3])]
)
def test_finished_files_are_not_downloaded_again_after_a_kill(hub, hanging, before, after, again):
    kill_while_one_file_hangs(hub, hanging, before)
    hub.prepare(*FLAGS, f"--workers={after}")
    assert sorted(download.file for download in hub.downloads) == list(map(name, again))
    require_released("hub")


@pytest.mark.slow
def test_a_new_commit_is_not_mixed_with_the_old(hub):
    kill_while_one_file_hangs(hub, 1, 2)
    hub.commit = "2" * 40
    hub.files = {name(number): parquet(texts) for number, texts in enumerate(TEXTS[::-1])}
    assert "the input has changed" in hub.prepare(*FLAGS, "--workers=1")
    require_texts(TEXTS[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_a_large_file_continues_from_its_row_group(hub, count):
    """Each row group takes a request of its own, and the first save falls in the second."""
    texts = [text for text in ["First.", "Second. " * 4000, "Third."] for _ in range(64)]
    padding = [random.Random(number).randbytes(REQUEST_BYTES // 64) for number in range(len(texts))]
    hub.files = {name(0): parquet(texts, 64, padding=padding), name(1): parquet(TEXTS[1])}

    def group_of(download):
        is_text = download.file == name(0) and download.end - download.start > REQUEST_BYTES
        return download.start // REQUEST_BYTES if is_text else None

    def slow_then_hang(download):
        if group_of(download) == 2:
            hub.closing.wait()
        time.sleep(1.1)  # so a save is due

    def reached():
        return 2 in map(group_of, hub.downloads)

    hub.before_sending = slow_then_hang
    hub.kill_when(reached, f"--workers={count}")
    hub.before_sending = lambda download: None
    hub.downloads.clear()

    hub.prepare(f"--workers={count}")
    assert set(map(group_of, hub.downloads)) == {None, 1, 2}
    require_texts([texts, TEXTS[1]])


@pytest.mark.slow
def test_a_fault_on_the_hub_is_placed_by_the_records_of_all_files(hub):
    hub.files[name(0)] = parquet(np.ma.masked_all(5, int))
    hub.files[name(1)] = parquet(np.ma.array([1, 2, 3], mask=[True, True, False]))
    assert "some/corpus, train record 8: `text` should be text" in hub.prepare("--workers=2", status=2)


@pytest.mark.slow
def test_a_refused_download_is_explained_and_then_continued(hub):
    hub.before_sending = lambda download: 403 if download.file == name(2) else None
    assert "some/corpus: cannot read this data set" in hub.prepare(*FLAGS, "--workers=2", status=2)

    hub.before_sending = lambda download: None
    hub.downloads.clear()
    hub.prepare(*FLAGS, "--workers=1")
    assert {download.file for download in hub.downloads} <= {name(2), name(3)}
    require_released("hub")


@pytest.mark.slow
def test_one_of_several_ranks_prepares(hub):
    ranks = [hub.start(*PREPARE, *FLAGS, "--workers=1", RANK=str(rank)) for rank in range(3)]
    messages = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0, 0], messages
    assert [download.file for download in hub.downloads] == sorted(hub.files)
    require_released("hub")
