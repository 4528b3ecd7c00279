import json
import shutil
from pathlib import Path

import pytest

from samestep import compare, load_recipe
from samestep.evaluation.compare import Metric, Point

RELEASED = Path(__file__).parents[1] / "fixtures" / "run-v1" / "run"


@pytest.fixture
def write_run(tmp_path):
    """The released run's record as today's version would write it, with changes."""

    def write(name, lines, overrides=(), **facts):
        record, folder = json.loads((RELEASED / "run.json").read_text()), tmp_path / name
        recipe = load_recipe(record["recipe"], {"run_dir": str(folder), **dict(overrides)})
        folder.mkdir(parents=True)
        (folder / "run.json").write_text(
            json.dumps(record | {"recipe": recipe.model_dump(mode="json")} | facts)
        )
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return folder

    return write


LINES = [
    {"step": 0, "tokens": 0, "val_loss": 5.0, "val_loss/acc": 6.0, "tasks/loss/acc": 0.25, "mine": 2},
    {"step": 1, "tokens": 64, "loss": 4.0, "lr": 0.1, "val_loss": 3.0, "tasks/loss/acc": 0.5, "mine": 7},
    {
        "step": 2,
        "tokens": 128,
        "loss": None,
        "skipped": True,
        "val_loss": 3.5,
        "val_loss/acc": 4.0,
        "mine": 3,
    },
    {"step": 3, "tokens": 192, "train_time": 61.2, "tasks/loss/acc_stderr": 0.1, "tasks/loss/acc": 0.375},
]


def test_each_metric_s_last_and_best_value(write_run):
    folder = write_run("a", LINES, status="running", steps=9)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "val_loss": 0.')

    (run,) = compare(folder).runs

    assert (run.status, run.step, run.steps, run.tokens, run.train_time) == ("running", 3, 9, 192, 61.2)
    assert run.metrics.keys() == {"loss", "val_loss", "val_loss/acc", "tasks/loss/acc", "mine"}
    assert run.metrics["val_loss"] == Metric(Point(3.5, 2), Point(3.0, 1), Point(3.0, 1), Point(5.0, 0))
    assert run.metrics["mine"] == Metric(Point(3, 2), None, Point(2, 0), Point(7, 1))
    assert (run.metrics["loss"].last, run.metrics["loss"].best) == (Point(None, 2), Point(4.0, 1))
    assert (run.metrics["val_loss/acc"].best, run.metrics["tasks/loss/acc"].best) == (
        Point(4, 2),
        Point(0.5, 1),
    )


def test_only_keys_that_differ_are_shown_and_a_released_run_has_today_s_defaults(write_run):
    code = {"objective": "Focal", "objective.gamma": 2}
    changed = write_run("b", [], {"optim.lr": 0.5, "data.train": ["other.txt"]}, code=code, processes=64)
    old = json.loads((RELEASED / "run.json").read_text())

    found = compare([RELEASED, write_run("a", []), changed])

    assert found.differences == {
        "data.train.0.path": [old["recipe"]["data"]["train"][0]["path"]] * 2 + ["other.txt"],
        "optim.lr": [old["recipe"]["optim"]["lr"]] * 2 + [0.5],
        "run.processes": [old["processes"]] * 2 + [64],
        "code.objective": [None, None, "Focal"],
        "code.objective.gamma": [None, None, 2],
    }
    last = json.loads((RELEASED / "metrics.jsonl").read_text().splitlines()[-1])
    assert found.runs[0].metrics["loss"].last == Point(last["loss"], last["step"])
    assert (found.runs[1].step, found.runs[1].metrics) == (0, {})


def test_the_command_prints_a_table_or_json(write_run, command, monkeypatch):
    runs = [
        write_run("x/run", LINES, {"seed": 7}),
        write_run("y/run", LINES[:1], {"seed": 8, "wandb.notes": "\x1b[2J"}),
    ]

    assert json.loads(command("compare", *runs, "--json").out) == compare(runs).as_dict()

    monkeypatch.setenv("COLUMNS", "100")
    table = command("compare", *runs).out
    rows = [" ".join(line.split()) for line in table.splitlines()]
    assert rows[0] == "x/run y/run" and "\x1b" not in table
    assert {"seed 7 8", "tokens 192 0", "loss not finite @2 -", "max 7.0000 @1 2.0000 @0"} <= set(rows)
    assert rows[rows.index("val_loss 3.5000 @2 5.0000 @0") + 1] == "best 3.0000 @1 5.0000 @0"

    monkeypatch.setenv("COLUMNS", "30")
    assert {"seed 7", "seed 8"} <= {
        " ".join(line.split()) for line in command("compare", *runs).out.splitlines()
    }


def test_a_folder_that_is_no_run_is_named(tmp_path, command):
    shutil.copy(RELEASED / "metrics.jsonl", tmp_path)
    done = command("compare", RELEASED, tmp_path)
    assert (done.status, done.out) == (2, "")
    assert f"{tmp_path} holds no run.json" in done.err
