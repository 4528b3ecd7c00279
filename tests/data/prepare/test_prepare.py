"""`samestep prepare`."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from samestep import InputError, load_recipe
from samestep.cli import main
from samestep.data import progress, workers
from samestep.data.corpus import open_corpus
from samestep.data.prepare import parts, prepare
from samestep.data.tokenizers import load_tokenizer

DOCUMENTS = [f"Document {number}: café. " * (number % 40 + 1) for number in range(200)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parts, "BATCH_CHARACTERS", 5000)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_SAVES", 0)
    jsonl("a.jsonl", DOCUMENTS)


def jsonl(name, texts):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def tokens(folder, split="train"):
    return [token for path in sorted(Path(folder).glob(f"{split}_*.npy")) for token in np.load(path).tolist()]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def as_bytes(texts):
    tokenizer = load_tokenizer("bytes")
    return [token for text in texts for token in [tokenizer.separator, *tokenizer.encode(text)]]


def stopped(monkeypatch, after, *args, **options):
    """Run `prepare`, with Ctrl-C pressed in place of one batch, and return the batches it encoded."""
    encode, count = workers._encode, 0

    def counted(*args):
        nonlocal count
        if count == after:
            raise KeyboardInterrupt
        count += 1
        return encode(*args)

    with monkeypatch.context() as patch:
        patch.setattr(workers, "_encode", counted)
        try:
            prepare(*args, tokenizer="bytes", workers=1, **options)
        except KeyboardInterrupt:
            assert count == after
    return count


def test_shards_hold_each_document_after_a_separator():
    jsonl("b.jsonl", ["", "last"])
    words = ["prepare", "a.jsonl", "b.jsonl", "--out", "out", "--tokenizer", "bytes", "--workers", "1"]
    assert main([*words, "--val-tokens", "1e3", "--shard-tokens", "30000"]) == 0

    expected = as_bytes([*DOCUMENTS, "last"])
    assert (tokens("out", "val"), tokens("out")) == (expected[:1000], expected[1000:])
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert (manifest["format_version"], manifest["documents"], manifest["tokens"]) == (1, 201, len(expected))


def test_the_count_of_workers_changes_no_byte():
    Path("tokenize.py").write_text("raise SystemExit('a worker ran a file of the working folder')")
    prepare("a.jsonl", "one", tokenizer="bytes", workers=1)
    prepare("a.jsonl", "two", tokenizer="bytes", workers=2)
    assert contents("one") == contents("two")


def test_gpt2_gives_the_stock_ids_and_a_spelt_out_separator_stays_text():
    tokenizers = pytest.importorskip("tokenizers")
    try:
        stock = tokenizers.Tokenizer.from_pretrained("openai-community/gpt2")
    except Exception:
        pytest.skip("cannot fetch GPT-2's tokenizer")
    stock.encode_special_tokens = True

    texts = [*DOCUMENTS[:5], "before <|endoftext|> after"]
    jsonl("a.jsonl", texts)
    prepare("a.jsonl", "out")
    assert tokens("out") == [token for text in texts for token in [50256, *stock.encode(text).ids]]
    assert tokens("out").count(50256) == len(texts)

    recipes = [{"tokenizer": name, "data": {"train": ["out"], "seq_len": 8}} for name in ("gpt2", None)]
    assert len({open_corpus(load_recipe(recipe)).fingerprint for recipe in recipes}) == 1


def test_ids_beyond_16_bits_survive():
    jsonl("a.jsonl", ["".join(map(chr, range(0x20000, 0x20000 + 70_001)))])
    prepare("a.jsonl", "out", tokenizer="chars", workers=1)
    assert tokens("out") == list(range(70_001))


@pytest.mark.parametrize("after", [0, 7, 20, 27])
def test_a_stopped_preparation_continues_to_the_same_bytes(monkeypatch, after):
    Path("long.txt").write_text("one long document " * 100_000)
    names, options = ["a.jsonl", "long.txt", "a.jsonl"], {"shard_tokens": 700_000, "val_tokens": 9000}
    whole = stopped(monkeypatch, None, names, "whole", **options)

    stopped(monkeypatch, after, names, "out", **options)
    with pytest.raises(InputError, match="not finished"):
        open_corpus(load_recipe({"tokenizer": "bytes", "data": {"train": ["out"]}}))
    assert stopped(monkeypatch, None, names, "out", **options) == whole - after
    assert contents("out") == contents("whole")


def test_a_killed_preparation_continues_to_the_same_bytes():
    jsonl("big.jsonl", DOCUMENTS * 60)
    code = (
        "import time; from samestep.data.prepare import prepare, writing\n"
        "from samestep.data import progress; progress.SECONDS_BETWEEN_SAVES = 0\n"
        "append = writing.ShardWriter.append\n"
        "def stall(self, ids): append(self, ids); time.sleep(99 * (self.tokens > 2e6))\n"
        "writing.ShardWriter.append = stall\n"
        "prepare('big.jsonl', 'out', tokenizer='bytes', shard_tokens=10**6, workers=2)"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while process.poll() is None and not Path("out/train_000002.npy").exists():
            time.sleep(0.02)
        process.kill()
    assert json.loads(Path("out/unfinished.json").read_text())["tokens"]["train"] > 0

    prepare("big.jsonl", "out", tokenizer="bytes", shard_tokens=10**6, workers=1)
    assert tokens("out") == as_bytes(DOCUMENTS) * 60


def test_a_hub_data_set_continues_from_the_record_where_it_stopped(monkeypatch):
    import pyarrow as pa
    from pyarrow import parquet

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("datasets").absolute())
    Path("set").mkdir()  # a folder laid out like a data set stands for one
    parquet.write_table(pa.table({"body": ["", *DOCUMENTS]}), "set/train.parquet")

    stopped(monkeypatch, 7, "hub:set", "out", field="body")
    stopped(monkeypatch, None, "hub:set", "out", field="body")
    assert tokens("out") == as_bytes(DOCUMENTS)


def test_a_mended_file_is_prepared_into_the_same_folder():
    Path("b.jsonl").write_text('{"text": "fine"}\n{oops\n{"text": "fine"}\n')
    with pytest.raises(InputError, match=r"b\.jsonl.*2"):
        prepare(["a.jsonl", "b.jsonl"], "out", tokenizer="bytes", workers=1)

    jsonl("b.jsonl", ["mended"])
    prepare(["a.jsonl", "b.jsonl"], "out", tokenizer="bytes", workers=1)
    assert tokens("out") == as_bytes([*DOCUMENTS, "mended"])


def test_an_input_edited_after_a_stop_is_read_from_the_start(monkeypatch):
    stopped(monkeypatch, 7, "a.jsonl", "out")
    jsonl("a.jsonl", DOCUMENTS[::-1])
    prepare("a.jsonl", "out", tokenizer="bytes", workers=1)
    assert tokens("out") == as_bytes(DOCUMENTS[::-1])


@pytest.mark.parametrize("after", [7, None])
def test_another_job_never_overwrites_a_folder(monkeypatch, after):
    stopped(monkeypatch, after, "a.jsonl", "out")
    with pytest.raises(InputError, match="another tokenizer"):
        prepare("a.jsonl", "out", tokenizer="chars")


def test_an_output_folder_inside_the_input_is_not_read_as_input():
    first = prepare(".", "shards", tokenizer="bytes", workers=1)
    assert prepare(".", "shards", tokenizer="bytes", workers=1) == first


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.txt"], "absent.txt"),
        (["ids.npy"], "need no preparing"),
        (["a.jsonl", "--out", "."], "holds the input"),
        (["a.jsonl", "--out", "full"], "not empty"),
        (["a.jsonl", "--out", "a.jsonl/below"], "cannot write"),
        (["a.jsonl", "--field", "body"], "body"),
        (["a.jsonl", "--val-tokens", "1e9"], "leaves nothing"),
        (["a.jsonl", "--shard-tokens", "0"], "shard_tokens"),
        (["a.jsonl", "--split", "test"], "hub:"),
        (["hub:"], "names no data set"),
        ([""], "path is empty"),
    ],
)
def test_bad_arguments_get_one_message(capsys, words, message):
    np.save("ids.npy", np.arange(5))
    Path("full").mkdir()
    Path("full/mine.txt").touch()
    assert main(["prepare", "--out", "out", "--tokenizer", "bytes", "--workers", "1", *words]) == 2
    assert message in capsys.readouterr().err
    assert contents("full") == {"mine.txt": b""}
