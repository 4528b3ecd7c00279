"""Plain text among conversations."""

from collections import Counter

import pytest

from samestep import InputError, inspect, train
from tests.plain import assert_plain
from tests.tiny import metrics_of, tiny_recipe


@pytest.fixture
def mixed(tmp_path, text, replies):
    sources = [{"path": text, "kind": "text", "weight": 1}, {"path": replies, "weight": 3}]
    return tiny_recipe(
        tmp_path / "run", replies, data__train=sources, train__steps=2, model__config__n_layer=1
    )


def test_text_takes_its_share_of_the_rows_and_trains_on_every_token(mixed, text, tmp_path):
    rows = list(inspect(mixed, rows=12))
    assert Counter(row.source for row in rows) == {"words": 3, "replies": 9}
    for row in rows:
        assert (-100 in row.targets) == (row.source == "replies")
        if row.source == "words":
            assert bytes(row.targets) in text.read_bytes()

    train(mixed)
    assert_plain(tmp_path / "run", mixed, tmp_path)
    last = metrics_of(tmp_path / "run")[-1]
    assert last["val_loss"] == last["val_loss/replies"] != last["val_loss/words"]


def test_an_epoch_is_one_pass_over_the_conversations(mixed, replies):
    alone = inspect(mixed, {"data.train": replies}).rows_per_epoch
    found = Counter(row.source for row in inspect(mixed, rows=None))
    assert found["replies"] == pytest.approx(alone, abs=1)


def test_a_later_phase_may_bring_the_text_in(mixed, replies):
    phase = {"start": 1, "data": {"train": [source.model_dump() for source in mixed.data.train]}}
    keys = {"data.train": replies, "phases": [phase]}
    assert [{row.source for row in inspect(mixed, keys, step=step)} for step in (1, 2)] == [
        {"replies"},
        {"replies", "words"},
    ]


def test_pairs_take_no_text(mixed):
    with pytest.raises(InputError, match="has no pairs"):
        inspect(mixed, {"data.kind": "preference"})
