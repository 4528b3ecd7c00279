"""Output that goes to a reader that has left, or to a terminal that cannot show it."""

import io
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

from samestep.cli import main


def test_a_listing_ends_quietly_when_its_reader_has_left():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        command = [sys.executable, "-m", "samestep", "recipes"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)

    assert (done.returncode, done.stderr) == (0, b"")


def test_training_that_a_broken_pipe_cut_short_is_not_reported_as_done(monkeypatch):
    monkeypatch.setattr("samestep.cli.train.run", Mock(side_effect=BrokenPipeError))

    with pytest.raises(BrokenPipeError):
        main(["train"])


def test_a_character_that_the_terminal_lacks_is_escaped(monkeypatch):
    terminal = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(terminal, encoding="latin-1"))
    monkeypatch.setattr("samestep.cli.generate.run", lambda args: print("é 語"))

    assert main(["generate", "model"]) == 0
    assert terminal.getvalue() == b"\xe9 \\u8a9e\n"
