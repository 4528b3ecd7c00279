import gc
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from samestep.data.chat import encoding, packing, stdlib_qa
from samestep.errors import InputError


def numbered(numbers):
    return [{"instruction": f"Count to {number}.", "output": str(number)} for number in numbers]


def numbers_in(examples):
    return sorted(int(example.trained[0].removesuffix("<|im_end|>")) for example in examples)


def test_what_is_cut_or_dropped_is_counted_by_reason_with_a_location(chat, said):
    long = "word " * 200
    records = [
        said("user: Q", "assistant: whole"),
        said(),
        said("user: Q"),
        said("user: Q"),
        said("user: Q", "assistant:  "),
        said("system: S", "user: ", "assistant: A"),
        said(f"user: {long}", "assistant: A"),
        said("user: Q", "assistant: fits", "user: Q", f"assistant: {long}"),
        said("user: Q", "assistant: before", "user: Q", "assistant: "),
    ]
    opened = chat(records=records, seq_len=64)

    assert sorted(example.trained for example in opened.train) == [
        [f"{reply}<|im_end|>"] for reply in ("before", "fits", "whole")
    ]
    assert all(example.text.endswith(f"{example.trained[0]}\n") for example in opened.train)
    for phrase, line in [
        ("1 dropped: empty", 2),
        ("2 dropped: no reply", 3),
        ("1 dropped: empty reply", 5),
        ("1 dropped: empty prompt", 6),
        ("1 dropped: the first reply ends beyond data.seq_len", 7),
        ("1 cut at a turn, to fit data.seq_len", 8),
        ("1 cut at a turn, before an empty reply", 9),
    ]:
        assert re.search(rf"{phrase} \(first at \S*chats\.jsonl\D+{line}\)", opened.notes), phrase


def test_an_example_may_fill_a_row_exactly(chat):
    length = len(chat(records=numbered([1])).train[0].ids)

    assert len(chat(records=numbered([1]), seq_len=length).train) == 1
    with pytest.raises(InputError, match=r"yields no examples: 1 dropped.*seq_len"):
        chat(records=numbered([1]), seq_len=length - 1)


def test_a_file_that_yields_nothing_is_refused_among_good_ones(chat, jsonl, said, tmp_path):
    jsonl(numbered([1]), "parts/a.jsonl")
    jsonl([said("user: Q")], "parts/b.jsonl")
    with pytest.raises(InputError, match=r"b\.jsonl yields no examples"):
        chat(tmp_path / "parts")


def test_validation_is_each_sources_tail_less_what_training_has(chat, jsonl, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 7)
    first = jsonl(numbered([*range(36), 36, 5, 100, 37]), "first.jsonl")
    opened = chat([first, jsonl(numbered(range(100, 120)), "second.jsonl")], val_fraction=0.1)

    assert [source.name for source in opened.data.val] == ["first", "second"]
    assert numbers_in(opened.val) == [36, 37, 118, 119]
    assert numbers_in(opened.train) == [*range(36), *range(100, 118)]
    assert "2 left out" in opened.notes


def test_given_validation_data_is_used_whole_and_its_overlap_is_counted(chat, jsonl):
    opened = chat(records=numbered(range(9)), val=jsonl(numbered([8, 9]), "held.jsonl"), val_fraction=0.5)

    assert numbers_in(opened.train) == list(range(9))
    assert numbers_in(opened.val) == [8, 9]
    assert "1 also in the training data" in opened.notes


def test_a_folders_validation_and_test_files_are_never_trained_on(chat, jsonl, tmp_path):
    for number, split in enumerate(["train", "validation", "test"]):
        jsonl(numbered([number]), f"set/{split}.jsonl")
    opened = chat(tmp_path / "set", val_fraction=0.5)

    assert (numbers_in(opened.train), numbers_in(opened.val)) == ([0], [1])
    assert "test.jsonl" in opened.notes


def test_sources_with_one_file_name_have_names_of_their_own(chat, jsonl):
    opened = chat([jsonl(numbered([1]), "a/chats.jsonl"), jsonl(numbered([2]), "b/chats.jsonl")])
    assert len({source.name for source in opened.data.train.sources}) == 2


def test_the_cache_knows_data_by_content(chat, jsonl, said, tmp_path, monkeypatch):
    path = jsonl([*numbered([41]), said()])
    before = chat(path)

    monkeypatch.setattr(encoding.ExampleEncoder, "encode", None)
    moved = chat(str(shutil.copy(path, tmp_path / "moved.jsonl")))
    assert moved.data.train.fingerprint == before.data.train.fingerprint
    assert "moved.jsonl" in moved.notes and "chats.jsonl" not in moved.notes


def test_a_stale_cache_is_never_used(chat, jsonl):
    path = jsonl(numbered([1]))
    runs = [chat(path)]

    status = path.stat()
    jsonl(numbered([2]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    runs += [
        chat(path),
        chat(path, "llama3"),
        chat(path, None),
        chat(path, tokenizer="bytes"),
        chat(path, chat={"train_on_prompts": True}),
        chat({"path": path, "fields": {"instruction": "output", "output": "instruction"}}),
    ]

    assert numbers_in(runs[1].train) == [2]
    assert len({run.data.train.fingerprint for run in runs}) == len(runs)


def test_a_truncated_cache_is_rebuilt(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    chat(records=numbered(range(5)))
    for path in (tmp_path / "cache").rglob("*.bin"):
        path.write_bytes(path.read_bytes()[:8])

    assert numbers_in(chat(records=numbered(range(5))).train) == list(range(5))


def test_memory_does_not_grow_while_a_file_is_tokenized(chat, monkeypatch):
    held, encode = [], encoding.ExampleEncoder.encode

    def watched(encoder, conversations):
        gc.collect()  # of all generations, or the count would depend on when the older ones last were
        held.append(sys.getallocatedblocks())
        return encode(encoder, conversations)

    monkeypatch.setattr(encoding.ExampleEncoder, "encode", watched)
    chat(records=numbered(range(3000)))
    assert len(held) > 4 and max(held[2:]) - held[2] < 500  # under one object for each three examples


def test_the_offline_questions_fill_rows_to_98_percent(chat, tmp_path):
    stdlib_qa.write(path := tmp_path / "new" / "qa.jsonl")
    opened = chat(path, tokenizer="bytes", seq_len=512)
    examples = opened.train

    assert len(examples) > 1000 and "dropped" not in opened.notes
    assert sum(len(example.ids) for example in examples) >= 0.98 * 512 * opened.data.train.rows_per_epoch
    assert any("math.sqrt" in example.text and "square root" in example.trained[0] for example in examples)


def test_changed_bytes_in_the_cache_are_never_trained_on(chat, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    expected = chat(records=numbered(range(5)))
    examples, notes = expected.train, expected.notes

    for path in [path for path in (tmp_path / "cache").glob("chat-*/*/*") if path.is_file()]:
        content = path.read_bytes()
        changed = content.replace(b'"tokens": ', b'"tokens": 1') if path.suffix == ".json" else content[::-1]
        path.write_bytes(changed)
        again = chat(records=numbered(range(5)))
        assert (again.train, again.notes) == (examples, notes), path.name

    with next((tmp_path / "cache").rglob("tokens.bin")).open("r+b") as file:
        file.write(b"\7")
    with pytest.raises(InputError, match="changed while it was being read"):
        _ = again.train


def test_sources_hold_no_files_open_and_outlive_their_cache(chat, jsonl, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    paths = [jsonl(numbered([number, 1000 + number]), f"{number}.jsonl") for number in range(20)]
    chat(paths[0])

    before = len(list(Path("/dev/fd").iterdir()))
    opened = chat(paths, val_fraction=0.5)
    assert len(list(Path("/dev/fd").iterdir())) < before + 5
    shutil.rmtree(tmp_path / "cache")
    assert numbers_in(opened.train) == list(range(20))


def test_of_a_huge_record_only_what_could_fit_is_tokenized(chat, said, monkeypatch):
    lengths, tokenize = [], encoding.ExampleEncoder._tokenized_whole

    def watched(encoder, texts):
        lengths.extend(map(len, texts))
        return tokenize(encoder, texts)

    turns = ["user: Q", "assistant: fits"]
    short = chat(records=[said(*turns * 40)], seq_len=64).train
    monkeypatch.setattr(encoding.ExampleEncoder, "_tokenized_whole", watched)
    huge = "word " * 200_000
    records = [
        said("user: Q", f"assistant: {huge}"),
        said(*turns * 20_000),
        said(*turns, *turns, f"user: {huge}"),
    ]
    opened = chat(records=records, seq_len=64)

    assert short[0] in opened.train and len(opened.train) == 2
    assert "1 dropped: the first reply ends beyond" in opened.notes and "2 cut at a turn" in opened.notes
    assert sum(lengths) < 100_000


def test_a_huge_record_is_whole_if_the_template_leaves_its_bulk_out(chat, said):
    words = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ eos_token }}"
    record = said("user: Q", f"assistant: <think>{'word ' * 100_000}</think>A", "user: Q", "assistant: B")
    opened = chat(records=[record], style="{% for m in messages %}" + words + "{% endfor %}")
    assert opened.train[0].trained == ["A</s>", "B</s>"]
