import json

import pytest

from samestep import load_recipe
from samestep.cli import main
from samestep.data.corpus import open_corpus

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


PHASED = (
    "r.yaml",
    "data={train: [fox.txt, dog.txt], seq_len: 16}",
    "train={batch_tokens: 32, steps: 1000000000000}",
    "phases=[{start: 6, data: {seq_len: 8}, train: {batch_tokens: 24}}]",
)


@pytest.fixture
def rows(run, tmp_path):
    (tmp_path / "dog.txt").write_text("Woof. " * 20)
    return lambda *words: [json.loads(line) for line in run(*words, "--json").splitlines()]


def test_the_rows_of_each_step_are_those_of_the_run_with_their_sources(rows):
    stepwise = [row for step in range(1, 9) for row in rows(*PHASED, f"--step={step}")]

    assert stepwise == rows(*PHASED, "--rows=18")
    assert [row["position"] for row in stepwise] == list(range(18))
    assert [row["source"] for row in stepwise[10:14]] == ["fox", "fox+dog", "dog", "dog"]
    assert [row["step"] for row in rows(*PHASED, "--step=1000000000000")] == [10**12] * 3


def test_a_runs_folder_gives_its_recipe_and_the_rows_that_it_passed_over(rows, tmp_path):
    recipe = load_recipe(PHASED[0], PHASED[1:])
    record = {
        "format_version": 1,
        "recipe": recipe.model_dump(mode="json"),
        "identity": {"data": open_corpus(recipe).fingerprint},
    }
    (tmp_path / "run.json").write_text(json.dumps(record | {"skips": [[1, 4]]}))

    assert rows(".", "--step=1") == rows(*PHASED, "--step=1")
    assert rows(".", "--step=2") == [row | {"step": 2} for row in rows(*PHASED, "--step=4")]

    (tmp_path / "run.json").write_text(json.dumps(record | {"skips": [1, 4]}))
    assert main(["inspect", ".", "--step=1"]) == 2


@pytest.mark.parametrize("step", [0, 1001])
def test_a_step_outside_the_run_is_refused(run, capsys, step):
    assert main(["inspect", "r.yaml", "data={train: fox.txt, seq_len: 16}", f"--step={step}"]) == 2
    assert "updates are 1 to 1000" in capsys.readouterr().err
