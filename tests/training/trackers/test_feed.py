"""What reaches a tracker that is slow, breaks, or is killed with the run."""

import json
import threading
import time

from samestep.training.trackers import feed
from samestep.training.trackers.feed import Feed


class Sink:
    name = "Sink"
    patience = 30.0

    def __init__(self, run, destination="a", holds=None, before_step=lambda step: None):
        self.folder = run.folder.path
        self.destination, self.holds, self.before_step = destination, holds, before_step
        self.steps, self.released = [], False

    def start(self, written):
        return written if self.holds is None else self.holds

    def log(self, step, values):
        self.before_step(step)
        self.steps.append(step)

    def log_samples(self, step, new, earlier):
        pass

    def finish(self, *, failed):
        pass

    def release(self):
        self.released = True


def follow(run, steps, **options):
    run.start(resume_at=steps[0] - 1)
    sink = Sink(run, **options)
    following = Feed(sink, run.folder)
    run.train(following, steps)
    following.close(failed=False)
    assert sink.released
    return sink.steps


def test_a_tracker_that_breaks_is_reported_once_and_catches_up_on_resume(run, capsys):
    def fail(step):
        if step == 4:
            raise OSError("disk on fire")

    follow(run, range(3))
    assert follow(run, range(3, 7), before_step=fail) == [3]
    assert capsys.readouterr().err.count("Sink stopped recording: disk on fire.") == 1
    assert follow(run, range(7, 9)) == [3, 4, 5, 6, 7, 8]


def test_a_tracker_that_hangs_holds_up_no_step_and_the_end_only_so_long(run, monkeypatch, capsys):
    monkeypatch.setattr(Sink, "patience", 0.2)
    answer = threading.Event()
    try:
        assert follow(run, range(5), before_step=lambda step: answer.wait()) == []
    finally:
        answer.set()

    assert "Sink stopped recording: no answer" in capsys.readouterr().err
    monkeypatch.setattr(Sink, "patience", 30.0)
    assert follow(run, range(5, 6)) == list(range(6))


def test_a_server_s_own_last_step_decides_what_is_sent(run):
    follow(run, range(6))
    assert follow(run, range(6, 8), holds=2) == [3, 4, 5, 6, 7]
    assert follow(run, range(4, 6), holds=7) == [4, 5]


def test_another_destination_gets_the_whole_run(run):
    follow(run, range(3))
    assert follow(run, range(3, 5), destination="b") == list(range(5))


def test_a_step_that_may_still_be_in_a_buffer_does_not_count_as_written(run, monkeypatch):
    monkeypatch.setattr(feed, "SETTLE_SECONDS", 0.001)
    recorded = {}

    def look(step):
        time.sleep(0.002)
        recorded[step] = json.loads((run.folder.path / "progress.json").read_text())["step"]

    follow(run, range(8), before_step=look)
    assert all(written < step - 1 for step, written in recorded.items() if step)
    assert recorded[7] > 0
