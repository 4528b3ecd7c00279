"""Phases and forks, on one process. tests/parallel has phases on the other layouts."""

import shutil

import pytest

from samestep import InputError, inspect, load_recipe, plan, train
from tests.plain import assert_plain
from tests.tiny import assert_same_run, curve, metrics_of, record_of, tiny_recipe, write_text

WSD = {"schedule": {"name": "wsd", "decay_fraction": 0.25}}


@pytest.fixture(scope="module")
def phases(tmp_path_factory, text):
    other = write_text(tmp_path_factory.mktemp("other") / "other.txt", seed=1)
    mix = [{"path": str(text), "weight": 1}, {"path": str(other), "weight": 2}]
    return [
        {"start": 2, "train": {"batch_tokens": 3 * 16}},
        {"start": 4, "data": {"train": mix, "seq_len": 40}, "train": {"batch_tokens": 5 * 40}},
    ]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, text, phases):
    return train(tiny_recipe(tmp_path_factory.mktemp("phases"), text, train__steps=6, phases=phases)).run_dir


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_phases_give_the_plain_loops_run(unbroken, tmp_path):
    assert curve(unbroken, "tokens") == [0, 112, 224, 272, 320, 520, 720]
    assert_plain(unbroken, record_of(unbroken)["recipe"], tmp_path)


def test_a_resume_may_add_or_change_only_phases_that_have_not_begun(tmp_path, text, phases, unbroken):
    def go(stop, chosen):
        return train(tiny_recipe(tmp_path, text, train={"steps": 6, "stop_at_step": stop}, phases=chosen))

    go(2, [])
    go(3, [phases[0], phases[1] | {"start": 5}])
    for changed in ([], [phases[0] | {"start": 1}], [{"start": 2, "train": {"batch_tokens": 16}}]):
        with pytest.raises(
            InputError, match=r"phases: the rows from step \d on differ, and the run is at step 3"
        ):
            go(None, changed)
    for stop in (4, 5, None):
        go(stop, phases)
    assert_same_run(tmp_path, unbroken, 0)


def test_plan_shows_each_phase(text, phases):
    found = plan(tiny_recipe("unused", text, train__steps=6, phases=phases))
    assert [(phase["steps"], phase["tokens"]) for phase in found.phases] == [(2, 224), (2, 96), (2, 400)]
    assert found.memory == found.phases[2]["memory"] != found.phases[0]["memory"]
    assert len(found.phases[2]["passes"]) == 2
    assert "steps 5 to 6 of 5 x 40 tokens, 400 in all" in str(found)


def test_forks_of_one_stable_run(tmp_path, text, phases):
    keys = {
        "train__steps": 8,
        "checkpoint": {"every": 1, "keep": 1, "keep_every": 3},
        "eval__every": 3,
        **WSD,
    }
    recipe = tiny_recipe(tmp_path / "parent", text, model__config__resid_pdrop=0.1, **keys)
    parent = train(recipe).run_dir
    assert sorted(folder.name[-1] for folder in (parent / "checkpoints").iterdir()) == ["3", "6", "8"]
    before = files_of(parent)

    def fork(name, step, **changes):
        return train(
            recipe, {"run_dir": tmp_path / name, "fork": {"run": parent, "step": step}} | changes
        ).run_dir

    same = fork("same", 3)
    assert_same_run(same, parent, 0)
    assert metrics_of(same)[:4] == metrics_of(parent)[:4]
    assert record_of(same)["run_id"] != record_of(parent)["run_id"]

    anneal = {"phases": phases[1:], "train.steps": 6, "schedule.decay_fraction": 0.4}
    assert_same_run(
        fork("anneal", 3, **anneal), train(recipe, anneal | {"run_dir": tmp_path / "one"}).run_dir, 0
    )
    assert curve(fork("longer", None, **{"train.steps": 10}), "step") == list(range(11))
    assert files_of(parent) == before

    fork("alone", 6, **{"train.stop_at_step": 6})
    shutil.move(parent, tmp_path / "gone")
    assert_same_run(fork("alone", 6), tmp_path / "gone", 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fork.step": 5}, "fork.step: .* has no checkpoint at step 5. It has: 6"),
        ({"fork.run": "nowhere"}, "fork.run: nowhere is no run's folder"),
        ({"seed": 1}, "seed: 0 before, 1 now. A fork goes on"),
        ({"phases": []}, "phases: the rows from step 2 on differ"),
        ({"train.steps": 5}, "train.steps: 5 is fewer than the 6"),
    ],
)
def test_a_fork_that_could_not_go_on_from_its_parent_is_refused(tmp_path, unbroken, changes, message):
    recipe = load_recipe(record_of(unbroken)["recipe"], {"run_dir": tmp_path, "fork.run": unbroken})
    with pytest.raises(InputError, match=message):
        train(recipe, changes)


def test_a_fork_does_not_take_its_parents_folder_for_its_own(unbroken):
    with pytest.raises(InputError, match="holds a run that did not begin as this fork"):
        train(record_of(unbroken)["recipe"], {"fork.run": unbroken})


def test_a_fork_may_lengthen_a_rotary_models_context(tmp_path, text):
    recipe = load_recipe(tiny_recipe(tmp_path / "parent", text, "llama", train__steps=1))
    longer = {"start": 1, "data": {"seq_len": 112}}
    changes = {"train.steps": 2, "phases": longer, "model.config.max_position_embeddings": 112}
    parent = train(recipe).run_dir
    forked = train(recipe, changes | {"run_dir": tmp_path / "fork", "fork.run": parent}).run_dir
    assert curve(forked, "loss") == curve(
        train(recipe, changes | {"run_dir": tmp_path / "one"}).run_dir, "loss"
    )


def test_a_second_trial_does_not_take_over_the_first_ones_mirror(tmp_path, text, phases):
    first = tiny_recipe(tmp_path / "first", text, train__steps=6, checkpoint__mirror=str(tmp_path / "mirror"))
    train(first, {"train.stop_at_step": 1})
    second = {"run_dir": tmp_path / "second", "train.stop_at_step": 1}
    for change in ({"optim.lr": 1e-4}, {"seed": 1}, {"phases": phases}, {"fork.run": tmp_path / "first"}):
        with pytest.raises(InputError, match="holds another run"):
            train(first, second | change)
    assert not (tmp_path / "second" / "run.json").exists()

    run_id = record_of(tmp_path / "first")["run_id"]
    shutil.rmtree(tmp_path / "first")
    assert record_of(train(first, {"optim.lr": 1e-4, "train.stop_at_step": 1}).run_dir)["run_id"] == run_id
    assert record_of(train(first, second | {"optim.lr": 1e-4}).run_dir)["run_id"] == run_id


def test_a_reopened_run_may_add_a_phase_that_has_not_begun(tmp_path, text, phases):
    train(recipe := tiny_recipe(tmp_path, text, train__steps=1))
    train(recipe, {"train.steps": 3, "train.stop_at_step": 2})
    train(recipe, {"train.steps": 3, "phases": phases[:1]})
    assert curve(tmp_path, "tokens") == [0, 112, 224, 272]


def test_inspect_warns_if_a_later_phase_has_other_data(unbroken, phases, text, capfd):
    inspect(unbroken, step=5)
    assert "not what the run" not in capfd.readouterr().err
    inspect(unbroken, {"phases": [phases[0], {"start": 4, "data": {"train": str(text)}}]}, step=5)
    assert "not what the run" in capfd.readouterr().err


def test_a_milestone_outlasts_its_key_and_a_lost_disk(tmp_path, text):
    mirror = {"checkpoint__mirror": str(tmp_path / "mirror")}
    recipe = tiny_recipe(run := tmp_path / "run", text, checkpoint__keep=1, **mirror)
    train(recipe, {"checkpoint.keep_every": 2, "train.stop_at_step": 3})
    train(recipe)
    assert (run / "checkpoints/step-00000002").is_dir()

    shutil.rmtree(run)
    with pytest.raises(InputError, match="holds another run"):
        train(recipe, {"run_dir": tmp_path / "trial", "guard.spikes": "skip"})
    train(recipe)
    fork = {"run_dir": tmp_path / "fork", "fork": {"run": run, "step": 2}, "checkpoint.mirror": None}
    assert_same_run(train(recipe, fork).run_dir, run, 0)
    assert not list(tmp_path.glob("fork/.*.partial"))
