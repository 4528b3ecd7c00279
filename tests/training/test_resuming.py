"""Nothing is lost: stopping, resuming, damage, and a recipe that has changed."""

import shutil

import pytest
import torch
from filelock import FileLock
from transformers import AutoModelForCausalLM

from samestep import InputError, TrainingError, export, load_recipe, train
from samestep.parallel.memory import ENOUGH_TOKENS
from tests.launching import ROOT
from tests.tiny import assert_same_run, curve, metrics_of, record_of, tiny_recipe, weights_of, write_text

DROPOUT = {"model__config__resid_pdrop": 0.1, "model__config__embd_pdrop": 0.1}


def kept(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory, text):
    """A recipe of 6 steps, and a folder with its run stopped at step 4 and with an unbroken one."""
    folder = tmp_path_factory.mktemp("resuming")
    recipe = tiny_recipe(folder / "run", text, train__steps=6, checkpoint__every=2, **DROPOUT)
    assert train(recipe, ["train.stop_at_step=4"]).status == "stopped"
    (folder / "run").rename(folder / "stopped")
    train(recipe, {"run_dir": folder / "whole"})
    return recipe, folder


@pytest.fixture
def stopped(originals):
    """A run of 6 steps that has checkpoints at steps 2 and 4."""
    recipe, folder = originals
    yield recipe, shutil.copytree(folder / "stopped", folder / "run")
    shutil.rmtree(folder / "run")


@pytest.mark.parametrize("more", [{}, {"optim__name": "muon"}, {"train__precision": "fp16"}])
def test_a_run_stopped_in_its_second_epoch_resumes_to_the_bit(tmp_path, more):
    short = write_text(tmp_path / "short.txt", words=90)
    keys = {"train__steps": 8, "eval__every": 2, "samples__prompts": "the", **DROPOUT, **more}
    train(tiny_recipe(tmp_path / "whole", short, **keys))
    for stop in (0, 5, None):
        train(tiny_recipe(tmp_path / "parts", short, train__stop_at_step=stop, **keys))

    assert 1 < metrics_of(tmp_path / "whole")[5]["epoch"] < 2
    assert_same_run(tmp_path / "parts", tmp_path / "whole", tolerance=0)
    assert (tmp_path / "parts/samples.jsonl").read_text() == (tmp_path / "whole/samples.jsonl").read_text()


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-200] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [truncate, flip_a_bit, lambda path: path.unlink()])
@pytest.mark.parametrize("file", ["part-00000.safetensors", "index.json", "stock/config.json"])
def test_a_damaged_checkpoint_is_skipped_for_the_newest_whole_one(stopped, capfd, harm, file):
    recipe, run = stopped
    harm(run / "checkpoints/step-00000004" / file)
    early = metrics_of(run)[:3]
    train(recipe)

    assert "step-00000004 is damaged" in capfd.readouterr().err
    assert metrics_of(run)[:3] == early
    assert_same_run(run, run.with_name("whole"), tolerance=0)


def test_with_no_whole_checkpoint_nothing_is_overwritten(stopped):
    recipe, run = stopped
    for part in run.glob("checkpoints/*/part-*"):
        truncate(part)
    before = snapshot(run)
    with pytest.raises(InputError, match="no whole checkpoint is left"):
        train(recipe)
    assert snapshot(run) == before


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "train.batch_tokens=32",
        "data.seq_len=8",
        "data.shuffle=false",
        "data.val_fraction=0.2",
        "model.config.n_layer=2",
        "model.config.resid_pdrop=0.3",
        "tokenizer=chars",
        "tuning.method=bias",
        "optim.name=muon",
        "train.steps=3",
    ],
)
def test_another_experiment_is_refused_by_key_and_nothing_changes(stopped, change):
    recipe, run = stopped
    before = snapshot(run)
    with pytest.raises(InputError, match=change.partition("=")[0]):
        train(recipe, [change])
    assert snapshot(run) == before


def test_data_is_known_by_content(stopped, tmp_path, text):
    recipe, _ = stopped
    moved = tmp_path / "moved.txt"
    moved.write_text(text.read_text().replace("fox", "box", 1))
    with pytest.raises(InputError, match=r"data\.train"):
        train(recipe, {"data.train": moved})
    shutil.copy(text, moved)
    assert (
        train(recipe, {"data.train": moved, "train.micro_batch_size": 5, "eval.every": 1}).status
        == "finished"
    )


def test_a_finished_run_is_left_alone_until_it_is_lengthened(stopped, capfd):
    recipe, run = stopped
    train(recipe)
    before = snapshot(run)
    assert train(recipe).status == "finished"
    assert snapshot(run) == before

    assert train(recipe, ["train.steps=8", "optim.lr=1e-4", "schedule.name=constant"]).step == 8
    assert "notice: optim.lr: 0.003 before, 0.0001 now" in capfd.readouterr().err
    assert curve(run, "step") == list(range(9))
    assert curve(run, "lr")[-2:] == [1e-4, 1e-4]


def test_two_jobs_cannot_share_a_folder(stopped):
    recipe, run = stopped
    with FileLock(run / ".lock"), pytest.raises(InputError, match="another job"):
        train(recipe)


def test_another_programs_folder_is_not_overwritten(tmp_path, text):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights.bin").write_text("precious")
    with pytest.raises(InputError, match=r"holds model but no run\.json"):
        train(tiny_recipe(tmp_path, text))


@pytest.mark.parametrize("background", [False, True])
def test_rotation_keeps_the_newest_and_the_best(tmp_path, text, background):
    policy = {"every": 1, "keep": 1, "keep_best": True, "background": background}
    train(
        tiny_recipe(tmp_path, text, checkpoint=policy, eval__every=1, optim__lr=3, schedule__name="constant"),
        {"guard.spikes": "off"},  # the rate is meant to make later steps worse
    )
    losses = curve(tmp_path, "val_loss")
    best = losses.index(min(losses))
    assert best < 3
    assert kept(tmp_path) == [f"step-{best:08d}", "step-00000004"]


def test_checkpoints_fall_at_epoch_ends_and_by_the_clock(tmp_path):
    short = write_text(tmp_path / "short.txt", words=90)
    train(
        tiny_recipe(tmp_path / "epochs", short, train__epochs=3, checkpoint={"every_epoch": True, "keep": 0})
    )
    epochs = [0, *curve(tmp_path / "epochs", "epoch")]
    ends = [step for step in range(1, len(epochs)) if int(epochs[step]) > int(epochs[step - 1])]
    assert len(ends) == 3
    assert kept(tmp_path / "epochs") == [f"step-{step:08d}" for step in ends]

    train(tiny_recipe(tmp_path / "clock", short, checkpoint={"every_minutes": 1e-9, "keep": 0}))
    assert len(kept(tmp_path / "clock")) == 5


def test_a_wall_time_limit_stops_even_an_evaluation_and_the_resumed_run_makes_up_for_it(tmp_path, text):
    result = train(tiny_recipe(tmp_path / "parts", text, train__stop_after_minutes=1e-9))
    assert (result.status, result.step, curve(tmp_path / "parts", "val_loss")) == ("stopped", 0, [])
    train(tiny_recipe(tmp_path / "parts", text))
    train(tiny_recipe(tmp_path / "whole", text))
    assert_same_run(tmp_path / "parts", tmp_path / "whole", tolerance=0)


@pytest.mark.parametrize(
    "keys",
    [
        {"train__stop_after_minutes": 1e-9},
        {"train__stop_at_step": 3, "optim": {"lr": 1e20, "weight_decay": 0}},
        {},
    ],
    ids=["no step", "not finite", "finished"],
)
def test_a_run_leaves_its_curves_however_few_they_are(tmp_path, text, closing_plot, keys):
    train(tiny_recipe(tmp_path, text, **keys))
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_steps_that_are_not_finite_end_the_run_and_are_never_saved(stopped):
    recipe, run = stopped
    with pytest.raises(TrainingError, match="up to step 8"):
        train(
            recipe, ["train.steps=20", "optim.lr=1e20", "optim.weight_decay=0", "train.max_nonfinite_steps=3"]
        )
    assert record_of(run)["status"] == "failed"
    assert [line["step"] for line in metrics_of(run) if line.get("skipped")] == [6, 7, 8]
    assert kept(run) == ["step-00000002", "step-00000004"]
    assert train(recipe).status == "finished"


def test_an_automatic_micro_batch_size_is_recorded_and_reused(tmp_path, text, monkeypatch):
    recipe = tiny_recipe(tmp_path, text, train__micro_batch_size="auto")
    with monkeypatch.context() as smaller:
        smaller.setitem(ENOUGH_TOKENS, "cpu", 48)
        train(recipe, ["train.stop_at_step=1"])
    assert record_of(tmp_path)["micro_batch_size"] == 3
    train(recipe)
    assert record_of(tmp_path)["micro_batch_size"] == 3


def test_the_stored_run_of_format_1_resumes(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    recipe = load_recipe(record_of("run")["recipe"], {"train.stop_at_step": None})
    AutoModelForCausalLM.from_pretrained(export("run", "exported"))

    assert train(recipe).status == "finished"
    assert curve("run", "step") == [0, 1, 2, 3, 4]
    # What the version that wrote it went on to compute.
    assert curve("run", "loss") == pytest.approx(curve("unbroken", "loss"), rel=1e-4)
    assert curve("run", "grad_norm") == pytest.approx(curve("unbroken", "grad_norm"), rel=1e-4)
    assert all(tensor.dtype == torch.float32 for tensor in weights_of("run").values())
