import json
from pathlib import Path

import numpy as np
import pytest

from samestep import InputError, load_recipe
from samestep.data.corpus import open_corpus
from samestep.data.phases import open_phases

END = 256
DOCUMENTS = [f"document {n} " + "x" * (n % 23) for n in range(40)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in DOCUMENTS))


def recipe(*overrides):
    data = {"train": "docs.jsonl", "seq_len": 32, "val_fraction": 0.1, "isolate_documents": True}
    return load_recipe({"tokenizer": "bytes", "data": data, "train": {"batch_tokens": 64}}, overrides)


def test_positions_restart_at_each_separator_and_nothing_else_changes():
    isolated, plain = open_corpus(recipe()), open_corpus(recipe("data.isolate_documents=false"))
    assert isolated.packed and not plain.packed and isolated.fingerprint != plain.fingerprint

    for ours, theirs, count in [(isolated.train, plain.train, 20), (isolated.val[0], plain.val[0], 2)]:
        rows, before = ours.read(np.arange(count)), theirs.read(np.arange(count))
        assert np.array_equal(rows.input_ids, before.input_ids) and np.array_equal(
            rows.targets, before.targets
        )
        for tokens, positions in zip(rows.input_ids.tolist(), rows.position_ids.tolist(), strict=True):
            expected = [0]
            for token in tokens[1:]:
                expected.append(0 if token == END else expected[-1] + 1)
            assert positions == expected


def test_a_row_stitched_after_a_change_of_length_holds_only_true_stretches():
    phases = open_phases(recipe("phases=[{start: 6, data: {seq_len: 64}}]"))
    text = "".join(f"{chr(END)}{document}" for document in DOCUMENTS)

    for step in range(6, 12):
        rows = phases.read(step, 0, 1)
        starts = np.flatnonzero(rows.position_ids[0] == 0)[1:]
        for inputs, targets in zip(
            np.split(rows.input_ids[0], starts), np.split(rows.targets[0], starts), strict=True
        ):
            assert END not in inputs[1:]
            assert "".join(map(chr, [*inputs, targets[-1]])) in text


def test_anothers_shards_need_a_separator():
    np.save("with.npy", np.array([1, 2, END] * 30, np.uint16))
    np.save("without.npy", np.array([1, 2, 3] * 30, np.uint16))

    rows = open_corpus(recipe("data.train=with.npy", "data.shuffle=false")).train.read(np.arange(1))
    assert rows.position_ids[0, :6].tolist() == [0, 1, 0, 1, 2, 0]
    with pytest.raises(InputError, match=r"data.isolate_documents: .* without.npy hold no separator"):
        open_corpus(recipe("data.train=without.npy"))
    with pytest.raises(InputError, match=r"data.isolate_documents: the tokenizer chars has no separator"):
        open_corpus(recipe("tokenizer=chars"))
