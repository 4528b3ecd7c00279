import dataclasses
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from samestep import export, load_recipe, plan, push, train
from samestep.cli import main
from samestep.publishing import upload, uploader
from samestep.publishing.connection import Connection
from samestep.publishing.repository import commit_model, open_repository, prune, signature
from tests.launching import recipe_file
from tests.tiny import record_of, tiny_recipe

pytestmark = pytest.mark.usefixtures("no_curve")


@pytest.fixture
def uploads_in_step(monkeypatch):
    """The uploading process's own work, done here as each checkpoint is written: no process has to start."""

    def at_once(self, job):
        self._held.mkdir(exist_ok=True)
        request = {"hub": self._hub.model_dump(), "run": self._run.path, "scratch": self._held}
        assert not upload._answer(request | vars(job))["warning"]

    monkeypatch.setattr(uploader.Uploader, "_add", at_once)


def pushing_recipe(tmp_path, text, **overrides):
    sizes = {"n_embd": 192, "n_inner": 384, "n_layer": 1}
    overrides = {"train__steps": 7, "train__batch_tokens": 32, "checkpoint__every": 2} | overrides
    recipe = tiny_recipe(tmp_path / "run", text, hub__repo_id="me/tiny", **overrides)
    return load_recipe(recipe, {f"model.config.{key}": size for key, size in sizes.items()})


def steps_in(repo):
    return sorted(int(name.removeprefix("step-")) for name in repo.branches if name != "main")


@pytest.mark.usefixtures("uploads_in_step")
@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ({}, [2, 4, 6, 7]),
        ({"hub__keep": 2, "hub__dtype": "bf16"}, [6, 7]),
        ({"hub__every": 2, "hub__keep": 1, "hub__dtype": "fp16"}, [6]),
        ({"hub__every": 3}, [4, 6]),
        ({"hub__checkpoints": False}, []),
    ],
)
def test_plan_gives_the_bytes_that_the_hub_ends_with(hub, tmp_path, text, overrides, steps):
    recipe = pushing_recipe(tmp_path, text, **overrides)
    planned = plan(recipe).hub
    train(recipe)

    assert steps_in(hub.repos["me/tiny"]) == steps
    assert planned["total"] == pytest.approx(hub.repos["me/tiny"].stored_bytes(), rel=0.02)
    assert planned["peak"] == pytest.approx(hub.peak_bytes, rel=0.02)


@pytest.mark.usefixtures("uploads_in_step")
def test_a_run_that_starts_again_keeps_its_new_checkpoints(hub, tmp_path, text):
    recipe = pushing_recipe(tmp_path, text, hub__keep=1, train__steps=20)
    train(recipe, {"train.stop_at_step": 6})
    shutil.rmtree(tmp_path / "run/checkpoints")
    train(recipe, {"train.stop_at_step": 4})
    assert steps_in(hub.repos["me/tiny"]) == [4, 6]


@pytest.mark.usefixtures("uploads_in_step")
def test_a_checkpoint_that_was_pushed_again_by_hand_stays(hub, tmp_path, text):
    train(pushing_recipe(tmp_path, text, train__steps=4, checkpoint__keep=0))
    push(tmp_path / "run", step=2)
    assert prune(Connection("me/tiny"), record_of(tmp_path / "run")["run_id"], 1) == ["step-00000002"]
    assert steps_in(hub.repos["me/tiny"]) == [2, 4]


@pytest.mark.usefixtures("uploads_in_step")
def test_cadence_type_and_keep_hold_across_stops(hub, tmp_path, text):
    settings = {"hub__every": 2, "hub__keep": 2, "hub__dtype": "bf16", "checkpoint__keep": 0}
    recipe = pushing_recipe(tmp_path, text, train__steps=8, **settings)
    for stop, steps in [(3, [2]), (5, [2, 4]), (None, [6, 8])]:
        train(recipe, {"train.stop_at_step": stop})
        assert steps_in(hub.repos["me/tiny"]) == steps
    assert len(hub.repos["me/tiny"].large_files) == 2

    for branch, step in [("step-00000006", 6), ("step-00000008", 8), ("main", 8)]:
        arrived = AutoModelForCausalLM.from_pretrained(hub.download("me/tiny", branch, tmp_path / branch))
        exact = export(tmp_path / "run", tmp_path / f"exact-{branch}", step=step)
        rounded = AutoModelForCausalLM.from_pretrained(exact, dtype=torch.bfloat16)
        torch.testing.assert_close(arrived.state_dict(), rounded.state_dict(), rtol=0, atol=0)

    push(tmp_path / "run", revision="exact", dtype="fp32")
    exact = hub.repos["me/tiny"].files("exact")["model.safetensors"]
    assert exact == (tmp_path / "run/model/model.safetensors").read_bytes()


@pytest.fixture
def put():
    """Commits two large files, as the run named does, or with None as a person does."""
    connection = open_repository(Connection("me/tiny"), private=True)

    def put(branch, run, weights, words=b"words"):
        files = {"model.safetensors": weights, "tokenizer.model": words}
        commit_model(connection, branch, files, "Title", signature(run) if run else "")

    return put


def test_only_what_this_run_alone_has_a_part_in_is_deleted(hub, put):
    repo = hub.repos["me/tiny"]
    put("main", None, b"also on main once", b"other words")
    put("main", None, b"main", b"other words")
    put("step-1", "another", b"another run's")
    put("step-2", None, b"pushed by hand")
    put("step-3", "another", b"overwritten")
    for step, weights in enumerate([b"over another's", b"edited", b"also on main once", b"tagged"], start=3):
        put(f"step-{step}", "mine", weights)
    put("step-4", None, b"edited", b"new words")
    repo.tags["best"] = repo.branches["step-6"]
    put("step-9", "mine", b"before a rewind", b"own words")
    put("step-9", "mine", b"after a rewind", b"own words")
    put("step-10", "mine", b"newest", b"own words")
    before = set(repo.large_files.values())

    assert prune(Connection("me/tiny"), "mine", 1) == ["step-3", "step-4"]
    assert steps_in(repo) == [1, 2, 3, 4, 10]
    assert before - set(repo.large_files.values()) == {b"before a rewind", b"after a rewind"}


@pytest.mark.parametrize("word", ["/refs", "/tree/", "/lfs-files/batch", "DELETE"])
def test_a_deletion_that_was_cut_short_is_finished_by_the_next(hub, put, word):
    for step in (1, 2, 3):
        put(f"step-{step}", "mine", b"weights %d" % step)
    hub.fail(word, 500)
    assert "older checkpoints stay" in upload._keep_newest(Connection("me/tiny"), "mine", 1, 99)

    hub.recover()
    hub.fail(word, 504, times=1, done=True)
    prune(Connection("me/tiny"), "mine", 1)
    assert steps_in(hub.repos["me/tiny"]) == [3]
    assert set(hub.repos["me/tiny"].large_files.values()) == {b"weights 3", b"words"}


def test_plan_says_when_a_free_account_is_too_small(hub, tmp_path, text, capsys):
    recipe = pushing_recipe(tmp_path, text, train__steps=200_000)
    found = plan(recipe)
    assert found.hub["total"] == pytest.approx(100_000 * 4 * found.parameters)
    assert f"total {found.hub['total'] / 1e9:.1f} GB" in str(found)
    assert "over the 100 GB" in str(found)
    assert "hub" not in str(dataclasses.replace(found, hub={}))

    assert main(["plan", str(recipe_file(recipe, tmp_path / "recipe.yaml")), "hub.keep=3", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["fits_free_hub"]
    assert facts["hub"]["total"] == pytest.approx(3 * 4 * found.parameters, rel=0.01)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"hub__every": 3}, "hub.every (3) is no multiple of checkpoint.every (2)"),
        ({"checkpoint__every_minutes": 5}, "cannot count"),
    ],
)
def test_plan_warns_of_pushes_that_the_steps_do_not_decide(tmp_path, text, capsys, overrides, said):
    plan(pushing_recipe(tmp_path, text, **overrides))
    assert said in capsys.readouterr().err
