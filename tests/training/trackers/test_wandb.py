"""The real W&B client, always offline, and what it wrote. An outage is an error raised in its place."""

import json
import os
import struct
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import wandb
from accelerate import PartialState
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from samestep import InputError, cli, load_recipe, train
from samestep.checkpoint.run_folder import RunFolder, append_line
from samestep.training.trackers import check_trackers, wandb_sink
from tests.tiny import tiny_recipe

ON = "wandb.project=tests"
BLOCK, HEADER = 32 * 1024, 7
WHOLE, LAST = 1, 4


class Log:
    """An offline run: LevelDB's log format, of protobuf records. The client ships no reader."""

    def __init__(self, path):
        self.folder, self.records = path.parent, []
        data, at, pending = path.read_bytes(), HEADER, b""
        while at + HEADER <= len(data):
            if (left := -at % BLOCK) and left < HEADER:
                at += left
                continue
            _, size, kind = struct.unpack_from("<IHB", data, at)
            pending += data[at + HEADER : at + HEADER + size]
            at += HEADER + size
            if kind in (WHOLE, LAST):
                self.records.append(Record.FromString(pending))
                pending = b""

    def all(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    @property
    def rows(self):
        return [values(record.item) for record in self.all("history")]

    @property
    def metrics(self):
        return [{k: v for k, v in row.items() if not k.startswith(("_", "samples"))} for row in self.rows]

    @property
    def last_table(self):
        path = [row["samples.path"] for row in self.rows if "samples.path" in row][-1]
        return json.loads((self.folder / "files" / path).read_text())


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def logs(run):
    files = (run.folder.path / "wandb").glob("offline-run-*/*.wandb")
    return [Log(path) for path in sorted(files, key=lambda path: path.stat().st_mtime_ns)]


def services():
    return [child for child in psutil.Process().children() if child.name() == "wandb-core"]


def test_each_step_is_one_record_beside_the_recipe_and_one_table(run, tmp_path, capsys):
    environment = dict(os.environ)
    run.session(range(7), ON, "optim.lr=3e-4", "wandb.tags=[a,b]", "wandb.group=sweep")

    (log,) = logs(run)
    assert log.metrics == run.folder.metrics()
    assert [row["_step"] for row in log.rows] == list(range(7))
    assert log.last_table["columns"] == ["step", "prompt", "reply"]
    assert log.last_table["data"] == [[3, "ROMEO:", "é *3*"], [6, "ROMEO:", "é *6*"]]

    started = log.all("run")[0]
    config = values(started.config.update)
    assert (started.run_id, started.project, started.display_name) == (run.id, "tests", "my run")
    assert (list(started.tags), started.run_group) == (["a", "b"], "sweep")
    assert config.pop("run") == {"layout": "ddp", "processes": 2, "parameters": 1234, "steps": 9}
    assert load_recipe({key: value for key, value in config.items() if key != "_wandb"}) == run.recipe
    assert [(m.glob_name, m.step_metric) for m in log.all("metric") if m.glob_name] == [("*", "step")]
    assert log.all("exit")[0].exit_code == 0

    assert "wandb sync" in capsys.readouterr().err
    assert (dict(os.environ), services()) == (environment, [])
    assert [path for path in (tmp_path / "home").rglob("*") if path.is_file()] == []


def test_real_training_that_stops_and_resumes_reaches_both_trackers_whole(run, text, monkeypatch):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setattr(PartialState, "_shared_state", {})  # the run makes its own
    keys = {"wandb__project": "tests", "tensorboard": True, "eval__every": 2, "samples__prompts": ["the"]}
    for stop in (3, None):
        train(tiny_recipe(run.folder.path, text, train__stop_at_step=stop, samples__max_new_tokens=4, **keys))
    lines, samples = run.folder.metrics(), run.folder.samples()

    first, second = logs(run)
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4]
    assert first.metrics + second.metrics == lines
    assert first.all("run")[0].run_id == second.all("run")[0].run_id == run.folder.record()["run_id"]
    assert second.last_table["data"] == [[row["step"], row["prompt"], row["reply"]] for row in samples]
    assert [row["step"] for row in samples] == [2, 4] and not services()

    events = accumulator.EventAccumulator(str(run.folder.path / "tensorboard")).Reload()
    manual = (Path(__file__).parents[3] / "docs" / "monitoring.md").read_text()
    for key in {key for line in lines for key in line} - {"step"}:
        shown = [(event.step, event.value) for event in events.Scalars(key)]
        assert shown == [(line["step"], pytest.approx(line[key])) for line in lines if key in line]
        assert f"`{key}`" in manual


def test_a_resumed_run_continues_the_same_run_with_each_step_once(run):
    run.session(range(5), ON)
    run.session(range(5, 10), ON)

    first, second = logs(run)
    assert first.all("run")[0].run_id == second.all("run")[0].run_id == run.id
    assert second.all("run")[0].resume  # so `wandb sync` appends it to the first
    assert first.metrics + second.metrics == run.folder.metrics()
    assert [row["_step"] for row in first.rows + second.rows] == list(range(10))
    assert [step for step, _, _ in second.last_table["data"]] == [3, 6, 9]


def test_steps_done_again_are_sent_again_and_replace_their_samples(run):
    run.session(range(8), ON)
    run.session(range(5, 10), ON, loss=3.0)

    _, second = logs(run)
    assert second.metrics == run.folder.metrics()[5:]
    assert [step for step, _, _ in second.last_table["data"]] == [3, 6, 9]


def test_turned_on_late_it_gets_every_earlier_step(run):
    run.session(range(600))  # enough for a log of several blocks
    append_line(run.folder.metrics_file, {"step": 600, "loss": float("nan"), "skipped": True})
    run.folder.samples_file.unlink()
    run.session(range(601, 603), ON)

    (log,) = logs(run)
    assert log.metrics[600] == {"step": 600, "skipped": True}
    assert [line["step"] for line in log.metrics] == list(range(603))


def test_the_client_s_private_names_are_where_they_were(run):
    wandb.setup()
    try:
        assert wandb_sink._mode(load_recipe({}).wandb) == "offline"
        assert wandb_sink.SERVICE_NAME in [child.name() for child in psutil.Process().children()]
        assert "WANDB_SERVICE" in os.environ
    finally:
        wandb.teardown()


def test_a_failed_run_is_marked_failed(run):
    trackers = run.start(ON)
    run.train(trackers, range(2))
    trackers.close(failed=True)

    assert logs(run)[0].all("exit")[0].exit_code == 1


def test_an_unreachable_server_means_an_offline_log(run, monkeypatch, capsys):
    def init(real=wandb.init, **options):
        if options["mode"] != "offline":
            raise wandb.errors.CommError("timed out")
        return real(**options)

    monkeypatch.setattr(wandb_sink, "_mode", lambda section: "online")
    monkeypatch.setattr(wandb, "init", init)
    run.session(range(3), ON)

    assert logs(run)[0].metrics == run.folder.metrics()
    assert "W&B cannot be used online: timed out" in capsys.readouterr().err


def test_the_death_of_the_client_s_service_costs_no_step(run, monkeypatch):
    monkeypatch.setattr(wandb_sink, "GRACE_SECONDS", 5.0)
    trackers = run.start(ON, "wandb.timeout=20")
    run.train(trackers, range(2))
    deadline = time.monotonic() + 60
    while not (run.folder.path / "wandb" / "progress.json").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)

    (service,) = services()
    service.kill()
    run.train(trackers, range(2, 5))
    trackers.close()
    run.session(range(5, 7), ON)

    assert logs(run)[-1].metrics == run.folder.metrics()
    assert services() == []


def test_a_run_of_the_caller_s_own_is_left_alone(run, tmp_path):
    own = wandb.init(project="mine", dir=tmp_path, mode="offline", settings={"console": "off"})
    try:
        run.session(range(2), ON)
        assert wandb.run is own
        own.log({"mine": 1})
        own.finish()
    finally:
        wandb.teardown()

    assert Log(next(tmp_path.glob("wandb/offline-run-*/*.wandb"))).metrics == [{"mine": 1}]
    assert logs(run)[0].metrics == run.folder.metrics()


def as_an_agent_does(monkeypatch, run_id, parameters):
    """Set a trial's environment, and return its arguments. The agent itself needs W&B's server."""
    config = {key: {"value": value} for key, value in parameters.items()}
    save_config_file_from_dict(path := os.path.abspath(f"agent/config-{run_id}.yaml"), config)  # noqa: PTH100
    given = {
        "SWEEP_ID": "s1",
        "RUN_ID": run_id,
        "SWEEP_PARAM_PATH": path,
        "PROJECT": "swept",
        "ENTITY": "lab",
    }
    for name, value in given.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    return create_sweep_command_args({"args": config})["args"]


def test_each_trial_of_a_sweep_has_its_own_folder_and_the_agent_s_run(tmp_path, text, monkeypatch):
    monkeypatch.setattr(PartialState, "_shared_state", {})
    Path("base.yaml").write_text(tiny_recipe("runs/base", text, train__steps=2).model_dump_json())

    for run_id, lr, more in [("first", 1e-5, []), ("second", 0.01, ["wandb.project=other"])]:
        flags = as_an_agent_does(monkeypatch, run_id, {"optim.lr": lr, "optim.clip": None})
        assert cli.main(["train", "base.yaml", *more, *flags]) == 0

        trial = SimpleNamespace(folder=RunFolder(tmp_path / "runs" / "base" / "sweep-s1" / run_id))
        assert (trial.folder.recipe().optim.lr, trial.folder.recipe().optim.clip) == (lr, None)
        (log,) = logs(trial)
        began = log.all("run")[0]
        assert (began.run_id, began.sweep_id, began.project, began.entity) == (run_id, "s1", "swept", "lab")
        assert log.metrics == trial.folder.metrics() and "val_loss" in log.metrics[-1]


def test_a_trial_that_the_caller_began_gets_the_metrics_and_stays_open(run, tmp_path, monkeypatch):
    as_an_agent_does(monkeypatch, "first", {"optim.lr": 0.5})
    try:
        with wandb.init(dir=tmp_path, settings={"console": "off"}) as own:
            run.session(range(3))
            own.log({"mine": 1})
    finally:
        wandb.teardown()

    log = Log(next(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    *ours, last = run.folder.metrics()
    assert log.metrics == [*ours, last | {"mine": 1}]


def test_the_trackers_leave_nothing_for_the_next_run_in_the_process(run):
    pytest.importorskip("torch.utils.tensorboard")
    before = dict(os.environ), set(threading.enumerate()), sys.stdout, sys.stderr
    check_trackers(load_recipe({}, [ON, "tensorboard=true"]))
    trackers = run.start(ON, "tensorboard=true")
    run.train(trackers, range(4))
    trackers.close()

    threads = {thread for thread in threading.enumerate() if "tqdm" not in type(thread).__module__}
    assert (dict(os.environ), threads | before[1], sys.stdout, sys.stderr) == before
    assert (wandb.run, services()) == (None, [])


@pytest.mark.parametrize("overrides", [[], [ON, "wandb.mode=disabled"]])
def test_nothing_starts_unless_it_is_asked_for(run, monkeypatch, overrides):
    monkeypatch.setitem(sys.modules, "wandb", None)
    threads = threading.active_count()
    trackers = run.start(*overrides)
    check_trackers(run.recipe)

    assert threading.active_count() == threads
    trackers.close()
    assert not (run.folder.path / "wandb").exists()


class TestBeforeTraining:
    @pytest.fixture(autouse=True)
    def no_service(self, monkeypatch):
        """The client reaches its server through the service, so without one nothing can be sent."""
        from wandb.sdk.wandb_setup import _WandbSetup

        monkeypatch.setattr(_WandbSetup, "ensure_service", lambda self: pytest.fail("started the service"))
        monkeypatch.delenv("WANDB_MODE")

    def check(self, *overrides):
        check_trackers(load_recipe({}, [ON, *overrides]))

    def test_a_missing_login_is_refused(self):
        with pytest.raises(InputError, match=r"not logged in.*wandb login.*wandb.mode=offline"):
            self.check()

    def test_a_key_is_enough(self, monkeypatch):
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        self.check()

    def test_a_malformed_key_is_refused(self, monkeypatch):
        monkeypatch.setenv("WANDB_API_KEY", "short")
        with pytest.raises(InputError, match="WANDB_API_KEY invalid"):
            self.check()

    def test_offline_needs_no_login(self, monkeypatch):
        self.check("wandb.mode=offline")
        monkeypatch.setenv("WANDB_MODE", "offline")
        self.check()

    def test_a_name_that_the_client_refuses_is_refused_now(self):
        with pytest.raises(InputError, match=r"wandb: Invalid project name 'a/b'"):
            self.check("wandb.project=a/b", "wandb.mode=offline")
