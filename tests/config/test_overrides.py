import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep import InputError, Recipe, load_recipe
from samestep.config.keys import keys_of

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

BASE = {
    "model": {"config": {"n_layer": 2, "n_head": 4}},
    "data": {"train": ["a.txt"], "seq_len": 8, "chat": {"train_on_prompts": True}},
    "train": {"steps": 10, "batch_tokens": 64},
    "optim": {"lr": 0.5, "clip": 3.0},
}
TEXT = st.text(st.characters(max_codepoint=0xFFFF, exclude_categories=["Cs"]), max_size=12)
VALID = {
    "seed": st.integers(0, 2**31),
    "run_dir": TEXT.filter(bool),
    "optim.lr": st.floats(0, 10),
    "optim.clip": st.none() | st.floats(0, 10),
    "optim.betas": st.lists(st.floats(0, 0.99), min_size=2, max_size=2),
    "train.steps": st.integers(1, 10**9),
    "train.compile": st.sampled_from([True, False, "auto"]),
    "train.micro_batch_size": st.just("auto") | st.integers(1, 64),
    "data.chat.skip_malformed": st.booleans(),
    "model.config.n_layer": st.integers(1, 99),
    "model.config.rope": st.dictionaries(st.sampled_from("ab"), st.floats(0, 1e12) | TEXT),
    "wandb.tags": st.lists(TEXT, max_size=3),
}
CHANGE = st.one_of(*(st.tuples(st.just(key), values) for key, values in VALID.items()))
ANY_VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["path", "lr", ""]), inner),
    max_leaves=4,
)
ANY_KEY = st.sampled_from([key for key, _, _ in keys_of(Recipe)]) | TEXT


@seeded
@given(st.lists(CHANGE, max_size=6))
def test_overrides_change_their_keys_from_left_to_right_and_nothing_else(changes):
    expected = load_recipe(BASE).model_dump(mode="json")
    for key, value in changes:
        *parents, last = key.split(".")
        section = expected
        for parent in parents:
            section = section[parent]
        section[last] = copy.deepcopy(value)

    words = [f"{key}={json.dumps(value)}" for key, value in changes]
    assert load_recipe(BASE, words).model_dump(mode="json") == expected
    assert load_recipe(BASE, dict(changes)).model_dump(mode="json") == expected


@settings(seeded, max_examples=400)
@given(ANY_KEY, ANY_VALUE.map(json.dumps) | st.text("[]{}:,'\"#&*-. 01ea", max_size=8))
def test_any_override_gives_a_recipe_that_can_be_stored_or_one_refusal(key, text):
    recipe = None
    with suppress(InputError):
        recipe = load_recipe(BASE, [f"{key}={text}"])
    if recipe:
        assert load_recipe(json.loads(json.dumps(recipe.model_dump(mode="json")))) == recipe


def test_one_length_clears_the_others():
    train = load_recipe(BASE, ["train.epochs=1.5"]).train
    assert (train.steps, train.epochs, train.tokens, train.batch_tokens) == (None, 1.5, None, 64)

    train = load_recipe(BASE, ["train={tokens: 10e9}"]).train
    assert (train.steps, train.epochs, train.tokens, train.batch_tokens) == (None, None, 10**10, 64)

    assert load_recipe(BASE, ["train.epochs=null"]).train.steps == 10
    with pytest.raises(InputError, match="sets both steps and epochs"):
        load_recipe(BASE, ["train.steps=1", "train.epochs=1"])


def test_a_mapping_is_merged_into_a_section_but_replaces_a_value():
    recipe = load_recipe(BASE, ["optim={lr: 1}", "data.chat={skip_malformed: true}", "model.config={a: 1}"])

    assert (recipe.optim.lr, recipe.optim.clip) == (1, 3)
    assert (recipe.data.chat.skip_malformed, recipe.data.chat.train_on_prompts) == (True, True)
    assert recipe.model.config == {"a": 1}


@pytest.mark.parametrize("text", ["12e45", "1.10", "007", "42", "no", "2026-01-01", "a=b", "12:30"])
def test_text_that_looks_like_something_else_stays_as_typed(text):
    assert load_recipe(BASE, [f"model.revision={text}"]).model.revision == text


def test_a_list_is_written_bare_or_in_brackets():
    recipe = load_recipe(BASE, ["data.train=[a.txt,{path: b.txt, weight: 3}]", "data.val=c.txt"])

    sources = [(source.path, source.weight) for source in recipe.data.train + recipe.data.val]
    assert sources == [("a.txt", None), ("b.txt", 3), ("c.txt", None)]
