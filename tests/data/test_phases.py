"""Every token and conversation here is unique, so the rows themselves show what was repeated or lost."""

import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from samestep import InputError, load_recipe
from samestep.data.corpus import open_corpus
from samestep.data.phases import open_phases
from samestep.data.rows import IGNORE
from samestep.data.shuffle import WINDOW_ROWS, first_drawn, shuffled
from samestep.data.spans import numbers_in

SIZES = {"a": 1000, "b": 610, "c": 390}
FIRST = {"a": 0x4E00, "b": 0x5E00, "c": 0x6E00}
CHATS = {"x": 60, "y": 40}
MIXES = [["a.txt"], ["b.txt", "a.txt"], ["a.txt", "b.txt", "c.txt"], ["./c.txt", "b.txt"]]
MIXES += [[{"path": path, "weight": n + 1} for n, path in enumerate(mix)] for mix in MIXES]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, size in SIZES.items():
        Path(f"{name}.txt").write_text("".join(chr(FIRST[name] + n) for n in range(size)), encoding="utf-8")
    for name, size in CHATS.items():
        # Every fifth is too long for a row of 64.
        pairs = [
            {"prompt": "Q", "completion": f"{name}{n}" + "." * (n % 7 if n % 5 else 60)} for n in range(size)
        ]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, pairs)))


def recipe(train, *phases, length=None, **data):
    data = {"train": train, "seq_len": 8, "val_fraction": 0.1, **data}
    settings = {"batch_tokens": 2 * data["seq_len"], **(length or {"steps": 1000})}
    tokenizer = "bytes" if data.get("kind") == "chat" else "chars"
    return load_recipe({"tokenizer": tokenizer, "data": data, "train": settings, "phases": list(phases)})


def phase(start, rows=2, seq_len=8, train=None):
    return {
        "start": start,
        "data": {"seq_len": seq_len, "train": train},
        "train": {"batch_tokens": rows * seq_len},
    }


def rows_of(phases, steps, skips=()):
    for step in range(steps):
        rows = phases.read(step, 0, phases.at(step).recipe.rows_per_step, skips)
        yield from zip(rows.input_ids.tolist(), rows.targets.tolist(), strict=True)


def replies(phases, rows):
    for targets in rows:
        text = phases.corpus.tokenizer.decode(token for token in targets if token != IGNORE)
        yield from (reply.rstrip(".") for reply in text.split("<|endoftext|>") if reply)


def held_replies(phases):
    targets = [row for val in phases.corpus.val for row in val.read(np.arange(len(val))).targets.tolist()]
    return set(replies(phases, targets))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("train", "data"),
    [(MIXES[2], {}), (MIXES[6], {}), (["x.jsonl", "y.jsonl"], {"kind": "chat", "seq_len": 64})],
)
def test_a_change_of_batch_goes_on_with_the_rows_of_a_run_without_phases(train, data, shuffle):
    seq_len = data.get("seq_len", 8)
    phases = open_phases(recipe(train, phase(7, 5, seq_len), phase(9, 3, seq_len), shuffle=shuffle, **data))
    plain = open_corpus(recipe(train, shuffle=shuffle, **data))

    inputs = [row for row, _ in rows_of(phases, 100)]
    assert inputs == plain.train.read(np.arange(len(inputs))).input_ids.tolist()
    assert phases.at(0).fingerprint == plain.fingerprint


@pytest.mark.parametrize("seed", range(24))
def test_no_token_of_an_epoch_is_repeated_lost_or_held_out(seed):
    rng = random.Random(seed)
    starts = sorted(rng.sample(range(1, 30), 3))
    changes = [
        phase(start, rng.randint(1, 3), rng.choice([4, 8, 8, 12]), rng.choice(MIXES)) for start in starts
    ]
    first = rng.choice(MIXES)
    phases = open_phases(
        recipe(first, *changes, phase(30, 8, 6, rng.choice(MIXES[2::4])), shuffle=seed % 3 > 0)
    )
    decode = phases.corpus.tokenizer.decode

    before = open_phases(recipe(first, shuffle=seed % 3 > 0))
    assert list(rows_of(phases, starts[0])) == list(rows_of(before, starts[0]))

    pairs = [
        (ord(given), ord(target))
        for inputs, targets in rows_of(phases, 170)
        for given, target in zip(decode(inputs), decode(targets), strict=True)
    ]
    assert all(target == given + 1 or target in FIRST.values() for given, target in pairs)
    for name, size in SIZES.items():
        trained = [target - FIRST[name] for _, target in pairs if 0 <= target - FIRST[name] < size]
        assert max(trained) < size * 0.9
        epoch = trained[: int(size * 0.9) - 13]  # an epoch's end loses less than a row
        assert len(set(epoch)) == len(epoch) == int(size * 0.9) - 13


def test_unshuffled_rows_go_on_at_the_next_token():
    phases = open_phases(recipe("a.txt", phase(3, 1, 20), shuffle=False))
    assert phases.read(3, 0, 1).input_ids.tolist() == [list(range(48, 68))]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("lengths", [(64, 128, 96), (128, 64, 128)])
def test_no_conversation_is_repeated_lost_or_held_out(lengths, shuffle):
    changes = phase(6, 2, lengths[1]), phase(9, 1, lengths[2])
    train = ["y.jsonl", "x.jsonl"]
    phases = open_phases(recipe(train, *changes, kind="chat", seq_len=lengths[0], shuffle=shuffle))
    seen = list(replies(phases, [targets for _, targets in rows_of(phases, 120)]))

    expected = {f"{name}{n}" for name, size in CHATS.items() for n in range(size)} - held_replies(phases)
    assert len(expected) <= 92
    assert Counter(seen[: len(expected)]) == Counter(expected)
    assert set(seen) == expected


def test_a_chat_source_comes_back_where_it_was_and_a_new_one_leaves_out_validation():
    Path("z.jsonl").write_text(
        Path("y.jsonl").read_text() + "\n" + Path("x.jsonl").read_text().split("\n")[-1]
    )
    changes = phase(3, 2, 64, "z.jsonl"), phase(40, 2, 64, "./x.jsonl")
    phases = open_phases(recipe("x.jsonl", *changes, kind="chat", seq_len=64, val="x.jsonl", shuffle=True))
    alone = open_phases(recipe("x.jsonl", kind="chat", seq_len=64, val="x.jsonl"))

    rows = list(rows_of(phases, 60))
    assert rows[:6] + rows[80:] == list(rows_of(alone, 23))
    assert "x59" not in replies(phases, [targets for _, targets in rows[6:80]])
    assert "z: 1 left out of training, since validation has them" in phases.at(3).notes


def test_skipped_rows_count_as_read_in_later_phases():
    phases = open_phases(recipe("a.txt", phase(4, 1, 4), shuffle=False))
    skips = [[2, 3], [2, 1], [5, 2]]

    assert [inputs[0] for inputs, _ in rows_of(phases, 6, skips)] == [0, 8, 16, 24, 64, 72, 80, 88, 96, 108]
    assert phases.read(4, 0, 1).input_ids[0, 0] == 64
    assert len(phases.read(4, 1, 1)) == 0


@pytest.mark.parametrize("draws", [0, 5, WINDOW_ROWS, 70_000, 99_999, 100_003, 290_000])
def test_the_rows_drawn_are_found_by_blocks(draws):
    rows = 100_003
    expected = shuffled(np.arange(draws - draws % rows, draws), rows, "k")
    assert np.array_equal(np.sort(numbers_in(first_drawn(draws, rows, "k"))), np.sort(expected))


def test_lengths_and_passes_add_up_over_the_phases():
    later = phase(10, 4, 10, ["a.txt", "b.txt"])
    phases = open_phases(recipe("a.txt", later, length={"tokens": 1000}, shuffle=False))

    assert [(p.start, p.steps, p.tokens) for p in phases] == [(0, 10, 160), (10, 21, 840)]
    assert phases.tokens_after(12) == 240
    assert phases.passes(phases.at(0)) == {"a": 20 / 112}
    assert phases.passes(phases.at(10)) == pytest.approx({"a": 739 / 900, "b": 101 / 549})

    phases = open_phases(recipe("a.txt", phase(28, 1, 16), length={"epochs": 1}))
    assert (phases.epochs_after(28), phases.steps, phases.epochs_after(56)) == (0.5, 56, 1)


def test_a_fingerprint_tells_a_change_of_its_own_phase_only():
    def fingerprints(*changes):
        return [each.fingerprint for each in open_phases(recipe(MIXES[2], *changes))]

    Path("copy.txt").write_bytes(Path("a.txt").read_bytes())
    ours = fingerprints(phase(3, train="a.txt"))
    assert fingerprints(phase(3, train="copy.txt"), phase(5, 4))[:2] == ours
    for other in phase(4, train="a.txt"), phase(3, 3, train="a.txt"), phase(3, train="b.txt"):
        assert fingerprints(other)[1] != ours[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (phase(1000), "phases: one starts after step 1000, but the run has only 1000"),
        (phase(5, train="c.txt"), "from step 5 on: data: c.txt would train on text that c.txt gives to val"),
        (phase(5, 1, 2000), "from step 5 on: data.train: a has 1,000 tokens"),
        (phase(5, train="gone.txt"), "gone.txt"),
    ],
)
def test_a_phase_that_cannot_run_is_refused_at_the_start(change, message):
    with pytest.raises(InputError, match=message):
        open_phases(recipe("a.txt", change, val="c.txt"))


def test_a_part_of_an_earlier_source_is_noted():
    phases = open_phases(recipe("[ab].txt", phase(5, train="a.txt"), val="c.txt"))
    assert any("a: starts from its beginning, so it repeats" in note for note in phases.at(5).notes)


@pytest.mark.parametrize("seq_len", [64, 66])
def test_a_source_that_has_finished_waits_for_the_others_of_its_epoch(seq_len):
    chat = {"kind": "chat", "seq_len": 64, "shuffle": False, "val_fraction": 0}
    phases = open_phases(
        recipe(
            ["y.jsonl", "x.jsonl"], phase(10, 2, seq_len, ["./y.jsonl", "x.jsonl"]), phase(11, 1, 65), **chat
        )
    )
    seen = list(replies(phases, [targets for _, targets in rows_of(phases, 90)]))

    assert phases.origins(10, 0, 2) == ["x", "x"]
    assert len(set(seen[:80])) == 80


def test_a_chat_source_is_known_by_its_content():
    Path("copy.jsonl").write_bytes(Path("x.jsonl").read_bytes())
    same, moved, wider = (
        open_phases(recipe(first, phase(3, 2, 96, "x.jsonl"), kind="chat", seq_len=64))
        for first in ("x.jsonl", "copy.jsonl", "[xy].jsonl")
    )
    assert list(rows_of(moved, 12)) == list(rows_of(same, 12))
    assert not any("repeats" in note for note in moved.at(3).notes)
    assert any("x: starts from its beginning, so it repeats" in note for note in wider.at(3).notes)
