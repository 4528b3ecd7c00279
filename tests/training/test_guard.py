import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from samestep import TrainingError, export, inspect, load_recipe, train
from samestep.training.guard import Guard
from samestep.training.metrics import Outcome
from samestep.training.progress import Progress
from tests.garbage import has_garbage, planted_recipe, write_planted
from tests.tiny import assert_same_run, curve, metrics_of, record_of, weights_of


def marked(run, key):
    return [line["step"] for line in metrics_of(run) if line.get(key)]


def kept(run):
    return sorted(int(folder.name[5:]) for folder in (run / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    return write_planted(tmp_path_factory.mktemp("brief") / "train.npy", [31, 32])


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return write_planted(tmp_path_factory.mktemp("long") / "train.npy", range(31, 56))


@pytest.fixture(scope="module")
def rolled(tmp_path_factory, long):
    return train(planted_recipe(tmp_path_factory.mktemp("rolled"), long, guard__spikes="rollback")).run_dir


def test_warn_names_the_step_and_changes_no_bit(tmp_path, brief, capsys):
    warned = train(planted_recipe(tmp_path / "warn", brief, train__steps=40)).run_dir
    assert marked(warned, "spike") == [31, 32]
    assert marked(warned, "skipped") == []
    assert "warning: step 31 is a spike: loss" in capsys.readouterr().err
    assert has_garbage(inspect(warned, step=31))
    assert kept(warned) == [40]

    unguarded = train(planted_recipe(tmp_path / "off", brief, train__steps=40, guard__spikes="off")).run_dir
    assert marked(unguarded, "spike") == []
    assert_same_run(warned, unguarded, 0)


def test_skip_leaves_the_update_out(tmp_path, brief):
    keys = {"guard__spikes": "skip", "checkpoint": {"every": 2, "keep": 0}, "train__stop_at_step": 34}
    run = train(planted_recipe(tmp_path / "run", brief, **keys)).run_dir
    assert marked(run, "spike") == marked(run, "skipped") == [31, 32]

    at = {
        step: weights_of(export(run, tmp_path / f"{step}/model", step=step).parent) for step in (30, 32, 34)
    }
    torch.testing.assert_close(at[30], at[32], rtol=0, atol=0)
    assert not torch.equal(at[32]["transformer.wte.weight"], at[34]["transformer.wte.weight"])


def test_rollback_passes_over_the_garbage(rolled):
    assert record_of(rolled)["status"] == "finished"
    assert curve(rolled, "step") == list(range(61))
    assert marked(rolled, "spike") == []
    # Ten high steps and the one before them, and then twice ten more.
    assert record_of(rolled)["skips"] == [[29, 11 * 4], [29, 20 * 4]]

    rows, unguarded = (list(inspect(source, step=30)) for source in (rolled, record_of(rolled)["recipe"]))
    assert [row.position for row in rows] == [row.position + 31 * 4 for row in unguarded]
    assert not any(has_garbage(inspect(rolled, step=step)) for step in (30, 31, 45, 60))


def test_the_rolled_back_run_is_one_that_never_had_those_rows(tmp_path, rolled, long):
    tokens = np.load(long)
    rows = [tokens[: 29 * 64 + 1], tokens[60 * 64 : 100 * 64 + 1]]
    for name, part in zip("ab", rows, strict=True):
        np.save(tmp_path / f"{name}.npy", part)
    keys = {"eval__tokens": 0, "data__val_fraction": 0, "guard__spikes": "off"}
    phases = [{"start": 29, "data": {"train": str(tmp_path / "b.npy")}}]
    clean = train(planted_recipe(tmp_path / "run", tmp_path / "a.npy", phases=phases, **keys)).run_dir
    assert curve(clean, "loss") == curve(rolled, "loss")
    torch.testing.assert_close(weights_of(clean), weights_of(rolled), rtol=0, atol=0)


def test_stops_and_other_checkpoints_change_no_decision(tmp_path, rolled, long):
    """Each stop is a checkpoint that the unbroken run lacks: before the garbage, and in each try."""
    lines = []

    def on_step(line):
        lines.append(line["step"])
        return len(lines) in (28, 36, 45, 58)

    recipe = planted_recipe(tmp_path, long, guard__spikes="rollback", checkpoint__every=0)
    assert [train(recipe, on_step=on_step).status for _ in range(5)] == [*["stopped"] * 4, "finished"]
    assert record_of(tmp_path)["skips"] == record_of(rolled)["skips"]
    assert_same_run(tmp_path, rolled, 0)


def test_rollback_gives_up(tmp_path):
    data = write_planted(tmp_path / "train.npy", range(21, 180))
    recipe = planted_recipe(tmp_path / "run", data, guard={"spikes": "rollback", "max_rollbacks": 2})
    with pytest.raises(TrainingError, match=r"has diverged.*after 2 rollbacks"):
        train(recipe)
    assert len(record_of(tmp_path / "run")["skips"]) == 2


@pytest.mark.parametrize("blow_up", [2, 24])
def test_a_run_that_ends_diverged_fails_and_keeps_its_last_healthy_checkpoint(tmp_path, blow_up):
    data, run = write_planted(tmp_path / "train.npy"), tmp_path / "run"
    recipe = planted_recipe(run, data, train__steps=blow_up + 6, checkpoint={"every": 1, "keep": 2})
    train(recipe, {"train.stop_at_step": blow_up})

    for _ in range(2):  # the same command does not pass it off as finished
        with pytest.raises(TrainingError, match=f"rose at step {blow_up + 2}.*fork.step={blow_up}"):
            train(recipe, {"optim.lr": 3, "optim.weight_decay": 0, "schedule.name": "constant"})
    assert (record_of(run)["status"], (run / "model").exists()) == ("failed", False)
    # The next checkpoint follows a step with a usual loss, but it is that step which did the harm.
    assert kept(run) == [blow_up, blow_up + 5, blow_up + 6]

    assert (
        train(recipe, {"run_dir": tmp_path / "fork", "fork": {"run": run, "step": blow_up}}).status
        == "finished"
    )
    assert train(recipe, {"optim.lr": 1, "guard.spikes": "off"}).status == "finished"


def test_a_tuning_run_that_is_ruined_in_its_first_steps_fails(tmp_path, rolled):
    """The loss rises before there is a level, and then settles below that of a guess."""
    data, run = write_planted(tmp_path / "train.npy"), tmp_path / "run"
    keys = {"train.steps": 16, "optim.lr": 0.35, "schedule.name": "constant", "checkpoint.every": 1}
    recipe = planted_recipe(run, data, **keys).model_dump() | {"model": {"pretrained": rolled / "model"}}
    for _ in range(2):
        with pytest.raises(
            TrainingError, match=r"has diverged.*is about .* at step 16.*No checkpoint is healthy"
        ):
            train(recipe)
    assert (record_of(run)["status"], (run / "model").exists()) == ("failed", False)
    assert kept(run) == [16]


def test_the_healthy_checkpoint_is_kept_at_a_phases_start(tmp_path):
    data, phases = write_planted(tmp_path / "train.npy"), [{"start": 14, "data": {"seq_len": 32}}]
    recipe = planted_recipe(tmp_path / "run", data, phases=phases, checkpoint__every=1)
    assert kept(train(recipe, {"train.stop_at_step": 16}).run_dir) == [15, 16]


def spikes_in(losses, norms=None, validated=(None, None), **keys):
    """`validated` are the validation losses at the start and at the end."""
    progress, found = Progress(), []
    progress.report({"val_loss": validated[0]} if validated[0] else {})
    guard = Guard(progress, load_recipe({}, keys), 1000, 256, SimpleNamespace(precision="fp32"), {})
    for loss, norm in zip(losses, norms or [1.0] * len(losses), strict=True):
        guard.admits(Outcome(loss, 0, norm, {}))
        progress.step, progress.line = progress.step + 1, {"loss": loss}
        found += [progress.step] * ("spike" in guard.marks)
    progress.report({"val_loss": validated[1]} if validated[1] else {})
    return found, guard.failure(last=True)


def noisy(levels, spread, seed=0):
    draw = random.Random(seed)
    return [level * math.exp(draw.gauss(0, spread)) for level in levels]


@pytest.mark.parametrize("spread", [0.002, 0.03, 0.15])
def test_noise_on_a_falling_curve_is_no_spike(spread):
    levels = [1 + 9 * step**-0.4 for step in range(1, 5001)]
    assert spikes_in(noisy(levels, spread), noisy([1] * 5000, 2 * spread, seed=1)) == ([], None)


def test_a_slow_rise_is_not_followed_for_ever():
    found, failure = spikes_in(noisy([2.0] * 100 + [2 + step / 200 for step in range(1000)], 0.01))
    assert 300 < found[0] < 400
    assert "has diverged" in failure


def test_a_norm_alone_is_a_spike_but_not_in_the_warm_up_nor_for_ever():
    losses, norms = [2.0] * 100, [1.0] * 70 + [20.0] * 30
    assert spikes_in(losses, norms) == (list(range(71, 81)), None)
    assert spikes_in(losses, norms, schedule={"warmup_steps": 65}) == ([], None)
    assert spikes_in(losses, [1.0] * 40 + [30.0] + [1.0] * 39 + [11.0] + [1.0] * 19) == ([], None)


def test_a_phase_has_a_level_of_its_own_unless_the_run_had_diverged():
    phases = [{"start": 50, "data": {"seq_len": 2048}}]
    assert spikes_in([1.0] * 50 + [4.0] * 50, phases=phases) == ([], None)
    assert spikes_in([1.0] * 45 + [4.0] * 55, phases=phases)[0] == list(range(46, 101))
    assert spikes_in([1.0] * 49 + [4.0] * 51, phases=phases) == ([50], None)


def test_a_phase_that_changes_only_the_batch_keeps_the_level():
    phases = [{"start": 50, "train": {"batch_tokens": 2048}}]
    assert spikes_in(noisy([3.0] * 50, 0.3) + [3.0] * 50, phases=phases)[1] is None
    assert "has diverged" in spikes_in([1.0] * 50 + [4.0] * 50, phases=phases)[1]


def test_a_rise_that_noise_hides_has_diverged_if_the_validation_agrees():
    losses = [2 + step / 100 + 0.25 * (-1) ** step for step in range(400)]
    assert spikes_in(losses, validated=(5, 6))[1] is None  # as it began
    assert spikes_in(losses, validated=(2, 6)) == spikes_in(losses)
    assert spikes_in(losses) == ([], "the run has diverged: the loss was 1.86, and is about 5.74 at step 400")


def test_one_easy_first_batch_is_not_the_level_to_come_back_to():
    assert spikes_in([0.1, *noisy([3.0] * 30, 0.1)], validated=(3, 4.5)) == ([], None)


def test_one_leap_early_in_the_warm_up_is_no_spike():
    warm_up = {"schedule": {"warmup_steps": 100}}
    losses = [3.0] * 18 + [7.7] + [3.0] * 11 + [7.7] * 2 + [3.0] * 47 + [7.7] + [3.0] * 20
    assert spikes_in(losses, **warm_up) == ([32, 80], None)
