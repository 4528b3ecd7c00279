import json
from pathlib import Path

import numpy as np
import pytest

import samestep
from samestep import InputError, load_recipe
from samestep.data.corpus import open_corpus
from samestep.data.phases import open_phases

END = 256
DOCUMENTS = [f"document {n} " + "x" * (n % 17) for n in range(40)]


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


@pytest.mark.parametrize(
    "model",
    [
        "{arch: gpt2, config: {n_layer: 1, n_head: 2, n_embd: 16, initializer_range: 0.5}}",
        "{arch: llama, config: {num_hidden_layers: 1, num_attention_heads: 2, hidden_size: 16, "
        "intermediate_size: 16, initializer_range: 0.5}}",
    ],
    ids=["gpt2", "llama"],
)
def test_the_loss_is_that_of_each_document_alone(model):
    import torch
    from transformers import AutoModelForCausalLM

    chosen = recipe(f"model={model}", "optim.lr=0", "train.steps=1", "run_dir=run", "train.device=cpu")
    samestep.train(chosen)
    stock = AutoModelForCausalLM.from_pretrained("run/model")

    total = 0
    for row in samestep.inspect(chosen, step=1):
        starts = [index for index, token in enumerate(row.input_ids) if token == END and index]
        assert starts
        for inputs, targets in zip(
            *(torch.tensor(ids).tensor_split(starts) for ids in (row.input_ids, row.targets)), strict=True
        ):
            logits = stock(inputs[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()

    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    assert next(line["loss"] for line in lines if "loss" in line) == pytest.approx(total / 64, rel=1e-5)
