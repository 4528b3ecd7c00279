import random

import pytest
import torch

from samestep.data.rows import IGNORE
from samestep.evaluation.endings import Question, ending_losses
from samestep.model.scorer import LocalScorer


def questions(count, longest_context, longest_ending):
    rng = random.Random(0)

    def ids(longest):
        return rng.choices(range(50), k=rng.randint(1, longest))

    return [Question(ids(longest_context), [ids(longest_ending) for _ in range(4)]) for _ in range(count)]


def alone(model, context, ending):
    """The ending's loss by the stock model, on as much of the context as fits."""
    ids = torch.tensor(context + ending)[-(model.config.max_position_embeddings + 1) :]
    with torch.no_grad():
        logits = model(ids[None, :-1]).logits[0, -len(ending) :]
    return torch.nn.functional.cross_entropy(logits, ids[-len(ending) :], reduction="sum").item()


def assert_as_alone(losses, model, asked):
    expected = [alone(model, question.context, ending) for question in asked for ending in question.endings]
    assert losses.flatten().tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("arch", "keys"),
    [("gpt2", {}), ("llama", {}), ("gpt_neox", {}), ("mistral", {"sliding_window": 6}), ("bloom", {})],
)
def test_endings_score_as_they_do_alone(sharp_model, arch, keys):
    model, asked = sharp_model(50, arch, **keys), questions(8, 12, 6)

    assert_as_alone(ending_losses(LocalScorer(model), asked, 100, ""), model, asked)


@pytest.mark.parametrize("batch_tokens", [1, 20, 1000])
def test_a_long_context_is_cut_from_the_left_for_any_batch_size(sharp_model, batch_tokens):
    model, asked = sharp_model(50, context=16), questions(10, 24, 16)

    assert_as_alone(ending_losses(LocalScorer(model), asked, batch_tokens, ""), model, asked)


def test_an_ending_longer_than_the_model_s_context_is_scored_whole(sharp_model):
    model, context, ending = sharp_model(50, context=8), [1, 2, 3], list(range(10, 20))

    [[loss]] = ending_losses(LocalScorer(model), [Question(context, [ending])], 100, "")

    halves = [alone(model, context + ending[:start], ending[start : start + 4]) for start in (0, 4, 8)]
    assert loss == pytest.approx(sum(halves), rel=1e-4)


def test_an_ending_with_no_tokens_is_never_the_likeliest(sharp_model):
    [losses] = ending_losses(LocalScorer(sharp_model(50)), [Question([1], [[], [2, 3]])], 100, "")

    assert losses.argmin() == 1


def test_equal_endings_tie_exactly(sharp_model):
    model = sharp_model(50)
    asked = [Question(one.context, [*one.endings, one.endings[0]]) for one in questions(20, 12, 6)]

    losses = ending_losses(LocalScorer(model), asked, 30, "")

    assert losses[:, 0].tolist() == losses[:, -1].tolist()
    assert_as_alone(losses, model, asked)


def test_each_context_runs_once_and_the_head_only_on_endings(sharp_model, on_ranks):
    asked = questions(20, 30, 6)

    _, [scorer] = on_ranks([sharp_model(50)], lambda scorer: ending_losses(scorer, asked, 128, ""))

    targets = [batch.targets for batch in scorer.batches[1:]]  # the first only asks whether masks work
    assert sum(map(len, targets)) == len(asked)
    assert max(batch.numel() for batch in targets) <= 128
    assert sum((batch != IGNORE).sum() for batch in targets) == sum(len(e) for q in asked for e in q.endings)
