import copy
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from samestep.data.rows import IGNORE, Rows
from samestep.errors import InputError
from samestep.model.scorer import LocalScorer

SEQ_LEN = 16


@dataclass
class Source:
    name: str
    rows: Rows

    def __len__(self):
        return len(self.rows)

    def read(self, indices):
        return self.rows[indices]


def source(name, count, example_length=SEQ_LEN):
    """Rows that train very unequal numbers of tokens."""
    rng = np.random.default_rng([count, *name.encode()])
    input_ids, targets = rng.integers(0, 256, (2, count, SEQ_LEN))
    targets[np.arange(SEQ_LEN) < rng.integers(0, SEQ_LEN, (count, 1))] = IGNORE
    positions = np.tile(np.arange(SEQ_LEN) % example_length, (count, 1))
    return Source(name, Rows(input_ids, targets, positions, np.full(count, SEQ_LEN)))


def stock_loss(model, *parts, example_length=SEQ_LEN):
    rows = Rows.joined(parts)
    with torch.no_grad():
        logits = model(torch.tensor(rows.input_ids).view(-1, example_length)).logits
    return F.cross_entropy(logits.flatten(0, 1), torch.tensor(rows.targets).flatten()).item()


@pytest.fixture(scope="module")
def model(sharp_model):
    return sharp_model(256)


@pytest.mark.parametrize(
    ("rows", "ranks", "micro_batch_size"), [(1, 2, 4), (9, 2, 1), (9, 2, 4), (9, 1, 2), (7, 3, 64)]
)
def test_loss_is_the_mean_over_trained_tokens_however_the_work_is_split(
    model, byte_tokenizer, evaluator, on_ranks, rows, ranks, micro_batch_size
):
    val = source("a", rows)
    validation = evaluator(byte_tokenizer, {}, val=[val])

    models = [copy.deepcopy(model) for _ in range(ranks)]
    results, scorers = on_ranks(models, lambda scorer: validation.scores(scorer, micro_batch_size))

    loss = stock_loss(model, val.rows)
    assert results == [results[0]] * ranks
    expected = {"val_loss": loss, "val_perplexity": math.exp(loss), "val_bpb": loss / math.log(2)}
    assert results[0] == pytest.approx(expected, rel=1e-5)
    for scorer in scorers:
        assert len(scorer.batches) == scorer.stop_checks == math.ceil(rows / ranks / micro_batch_size)
        assert all(len(b.targets) <= micro_batch_size and b.position_ids is None for b in scorer.batches)


def test_sources_share_the_budget_and_a_small_one_leaves_its_part_to_the_others(
    model, byte_tokenizer, evaluator
):
    web, tiny, code, empty = source("web", 30), source("tiny", 2), source("code", 9), source("empty", 0)
    validation = evaluator(byte_tokenizer, {"eval.tokens": 13 * SEQ_LEN - 1}, val=[web, tiny, empty, code])

    scores = validation.scores(LocalScorer(model), 4)

    used = {"/web": [web.rows[:5]], "/tiny": [tiny.rows], "/code": [code.rows[:5]]}
    used[""] = [rows for [rows] in used.values()]
    expected = {f"val_loss{name}": stock_loss(model, *rows) for name, rows in used.items()}
    for name, loss in list(expected.items()):
        expected[name.replace("loss", "perplexity")] = math.exp(loss)
        expected[name.replace("loss", "bpb")] = loss / math.log(2)
    assert scores == pytest.approx(expected, rel=1e-5)


def test_packed_examples_score_as_they_do_alone(model, byte_tokenizer, evaluator):
    val = source("chat", 5, example_length=4)

    scores = evaluator(byte_tokenizer, {}, val=[val], packed=True).scores(LocalScorer(model), 2)

    assert scores["val_loss"] == pytest.approx(stock_loss(model, val.rows, example_length=4), rel=1e-5)


@pytest.mark.parametrize(("keys", "val"), [({}, []), ({"eval.tokens": 0}, [source("a", 3)])])
def test_nothing_to_evaluate_gives_no_keys(model, byte_tokenizer, evaluator, keys, val):
    idle = evaluator(byte_tokenizer, keys, val=val)

    assert idle.scores(LocalScorer(model), 2) == {}
    assert idle.samples(LocalScorer(model), 0) == []


def test_a_budget_that_would_leave_a_source_out_is_refused(byte_tokenizer, evaluator):
    with pytest.raises(InputError, match=r"eval\.tokens: 20 .* at least 32"):
        evaluator(byte_tokenizer, {"eval.tokens": 20}, val=[source("a", 3), source("b", 3)])


def test_a_diverged_model_is_scored_without_overflow(model, byte_tokenizer, evaluator):
    diverged = copy.deepcopy(model)
    diverged.transformer.ln_f.weight.data *= 1e4

    scores = evaluator(byte_tokenizer, {}, val=[source("a", 2)]).scores(LocalScorer(diverged), 2)

    assert scores["val_loss"] > 1000
    assert math.isfinite(scores["val_perplexity"])


def test_evaluation_leaves_the_random_state_alone(model, byte_tokenizer, evaluator, jsonl, hellaswag_records):
    keys = {
        "eval.hellaswag": jsonl(hellaswag_records[:2]),
        "samples.prompts": "A",
        "samples.max_new_tokens": 4,
    }
    before = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()

    everything = evaluator(byte_tokenizer, keys, val=[source("a", 2)])
    everything.scores(LocalScorer(model), 2)
    everything.samples(LocalScorer(model), 0)

    assert (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()) == before
