import pytest

from samestep import InputError, load_recipe


def test_a_phase_keeps_what_the_one_before_set():
    phases = "[{start: 5, data: {seq_len: 2048}}, {start: 9, data: {train: b}, train: {batch_tokens: 4096}}]"
    recipe = load_recipe({}, ["data.train=a", f"phases={phases}"])
    last = ["data={train: b, seq_len: 2048}", "train.batch_tokens=4096"]

    assert list(recipe.by_phase()) == [0, 5, 9]
    assert recipe.by_phase()[9] == load_recipe({}, last)
    assert recipe.longest_seq_len == 2048
    assert load_recipe(recipe.model_dump(mode="json")) == recipe


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ("[{start: 0}]", r"phases.start \(entry 1\): should be 1 or more"),
        ("[{data: {seq_len: 8}}]", r"phases.start \(entry 1\): should be given"),
        ("[{start: 4}, {start: 4}]", r"phases: each should start later .* 4 follows 4\.$"),
        ("[{start: 4, optim: {lr: 1}}]", "phases.optim: unknown key. A phase .* only data.train"),
        ("[{start: 4, data: {shuffle: false}}]", "phases.data.shuffle: unknown key. A phase"),
        ("[{start: 4, data: {train: []}}]", "phases.data.train .* should name a source"),
        ("[{start: 4, data: {train: [{pth: a}]}}]", "Did you mean phases.data.train.path"),
        ("[{start: 4, data: {seq_len: 1000}}]", "`phases`, from step 4 on, train.batch_tokens .* multiple"),
    ],
)
def test_a_wrong_phase_is_refused_by_key(phases, message):
    with pytest.raises(InputError, match=message):
        load_recipe({}, [f"phases={phases}"])


@pytest.mark.parametrize("word", ["off", "false"])
def test_the_guard_turns_off(word):
    assert load_recipe({}, [f"guard.spikes={word}"]).guard.spikes == "off"


def test_a_forks_keys_are_overridden_one_by_one():
    fork = load_recipe({"fork": {"run": "runs/a"}}, ["fork={step: 3}"]).fork
    assert (fork.run, fork.step) == ("runs/a", 3)
