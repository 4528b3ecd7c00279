import shutil
import sys
import threading

import pytest

from samestep.config.services import Hub
from samestep.publishing import uploader as uploading
from samestep.publishing.hub import Uploader


def checkpoint(run, step):
    folder = run.checkpoints / f"step-{step:08d}"
    folder.mkdir(parents=True)
    (folder / "weights").write_text(f"weights {step}")
    return folder


@pytest.fixture
def slow_uploads(monkeypatch):
    """In place of the uploading process: waits to be let go, then notes what it was given to read."""

    class Uploads:
        def __init__(self):
            self.begun, self.go_on, self.sent = threading.Event(), threading.Event(), []

    def upload(uploader, job):
        uploads.begun.set()
        uploads.go_on.wait(60)
        held = uploader._held / job.revision / "weights"
        uploads.sent.append(held.read_text() if job.checkpoint else "final")
        return "url"

    uploads = Uploads()
    monkeypatch.setattr(Uploader, "_upload", upload)
    return uploads


def test_a_checkpoint_outlives_its_rotation_and_the_final_model_goes_first(finished_run, slow_uploads):
    run = finished_run()
    uploader = Uploader(Hub(repo_id="me/tiny"), run)
    for step in (1, 2, 3):
        uploader.checkpoint(folder := checkpoint(run, step))
        shutil.rmtree(folder)
    assert slow_uploads.begun.wait(60)
    uploader.final()
    slow_uploads.go_on.set()
    uploader.close(wait=True)

    assert slow_uploads.sent == ["weights 1", "final", "weights 2", "weights 3"]
    assert not list(run.path.glob(".*"))
    assert not [thread for thread in threading.enumerate() if "upload" in thread.name]


def test_slow_uploads_do_not_fill_the_disk(finished_run, slow_uploads, monkeypatch, capsys):
    monkeypatch.setattr(uploading, "BACKLOG_BYTES", 1)
    run = finished_run()
    uploader = Uploader(Hub(repo_id="me/tiny"), run)
    for step in range(1, 7):
        uploader.checkpoint(checkpoint(run, step))
        assert slow_uploads.begun.wait(60)
        shutil.rmtree(run.checkpoints / f"step-{step:08d}")
    slow_uploads.go_on.set()
    uploader.close(wait=True)

    assert slow_uploads.sent == ["weights 1", "weights 5", "weights 6"]
    assert "step-00000002 was not pushed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "sent"), [({}, []), ({"repo_id": "a/b", "checkpoints": False}, ["final"])]
)
def test_only_what_the_recipe_asks_for_is_pushed(finished_run, slow_uploads, settings, sent):
    run = finished_run()
    slow_uploads.go_on.set()
    uploader = Uploader(Hub(**settings), run)
    uploader.checkpoint(checkpoint(run, 1))
    uploader.final()
    uploader.close(wait=True)
    assert slow_uploads.sent == sent


def test_the_death_of_the_uploading_process_is_only_a_warning(finished_run, monkeypatch, capsys):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    run = finished_run()
    uploader = Uploader(Hub(repo_id="me/tiny"), run)
    uploader.checkpoint(checkpoint(run, 20))
    uploader.close(wait=True)
    assert f"samestep push {run.path} me/tiny --step 20" in capsys.readouterr().err


@pytest.mark.parametrize("trouble", ["hangs", "backs off"])
def test_a_stop_does_not_wait_for_an_upload(hub, finished_run, capsys, trouble):
    run = finished_run()
    run.metrics_file.unlink()  # no curve to draw
    if trouble == "hangs":
        hub.commits_go_on.clear()
    else:
        hub.fail("/commit/", 429, headers={"Retry-After": 300})
    uploader = Uploader(Hub(repo_id="me/tiny"), run)
    uploader.final()
    assert (hub.commit_reached if trouble == "hangs" else hub.fault_reached).wait(120)
    uploader.close(wait=False)

    assert hub.repos["me/tiny"].files("main") == {}
    assert f"samestep push {run.path} me/tiny" in capsys.readouterr().err
    assert not list(run.path.glob(".*"))
