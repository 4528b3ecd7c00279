import json

import pytest

from samestep.cli import main

TEXT = "The quick brown fox jumps over the lazy dog. " * 4
END = 256


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.delenv("NO_COLOR", raising=False)
    (tmp_path / "fox.txt").write_text(TEXT)
    records = [
        {"prompt": "Hi\x1b", "completion": "Olá"},
        {"prompt": "2+2", "completion": "4"},
        {"messages": []},
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "r.yaml").write_text("{tokenizer: bytes, data: {val_fraction: 0, shuffle: false}}")

    def output(*words):
        assert main(["inspect", *words]) == 0
        return capsys.readouterr().out

    return output


def test_json_holds_every_text_row_of_the_epoch_and_nothing_else(run):
    output = run("r.yaml", "data.train=fox.txt", "data.seq_len=16", "--rows", "all", "--json")
    rows = [json.loads(line) for line in output.splitlines()]

    tokens = [END, *TEXT.encode()]
    assert len(rows) == len(TEXT) // 16
    for start, row in zip(range(0, len(TEXT), 16), rows, strict=False):
        assert row["input_ids"] == tokens[start : start + 16]
        assert row["targets"] == tokens[start + 1 : start + 17]
        assert row["position_ids"] == list(range(16))


def test_a_text_row_shows_all_its_targets(run):
    output = run("r.yaml", "data.train=fox.txt", "data.seq_len=16", "--rows", "1")
    assert f"<|endoftext|>[[{TEXT[:16]}]]" in output and "1 of 11 rows" in output


def test_chat_rows_show_the_replies_marked_and_the_counts(run, monkeypatch):
    words = "r.yaml", "data.kind=chat", "data.train=chats.jsonl"
    output = run(*words)

    assert "User:\nHi\\x1b\n\nAssistant:\n[[Olá<|endoftext|>]]\n---\n" in output
    assert "[[4<|endoftext|>]]" in output
    assert "1 dropped: empty (first at chats.jsonl, line 3)" in output

    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[32mOlá<|endoftext|>\x1b[0m" in run(*words)


def test_a_sources_weight_is_its_share_of_the_rows(run, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(f'{{"prompt": "Q", "completion": "{name * 30}"}}\n' * 20)
    train = "data.train=[{path: a.jsonl, weight: 3}, {path: b.jsonl, weight: 1}]"
    output = run("r.yaml", "data.kind=chat", "data.seq_len=64", train, "--rows=all", "--json")

    replies = [chr(json.loads(line)["targets"][30]) for line in output.splitlines()]
    assert (replies.count("a"), replies.count("b")) == (30, 10)


def test_the_instruct_quickstart_needs_no_download(run):
    assert "examples to train on" in run("instruct-quickstart", "--rows=1")
