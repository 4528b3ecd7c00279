"""Users' text stays text in all output."""

import io
import pickle

import pytest

from samestep.cli import main
from samestep.console import tell, warn
from samestep.data import progress
from samestep.data.reading import MalformedRecord
from samestep.errors import InputError, TrainingError

CODES = "a\x1b[2J\x07\r\x9b\u202e\udcffb"
SPELT = r"a\x1b[2J\x07\r\x9b\u202e\udcffb"
PLAIN = "é 語 👩\u200d🔬\tمی\u200cخواهم \\x1b\n"


@pytest.mark.parametrize("error", [InputError(CODES), TrainingError(CODES), MalformedRecord(CODES, CODES)])
def test_an_error_spells_out_control_codes_even_from_another_process(error):
    for found in (error, pickle.loads(pickle.dumps(error))):
        assert str(found) in (SPELT, f"{SPELT}: {SPELT}")


def test_a_warning_spells_out_control_codes_and_nothing_else(capsys):
    warn(CODES + PLAIN)
    assert capsys.readouterr().err == f"warning: {SPELT}{PLAIN}\n"


def test_progress_spells_out_control_codes(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with progress.progress(CODES) as report:
        report(CODES)
    tell(CODES)
    assert capsys.readouterr().err == f"{SPELT}: {SPELT}\n{SPELT}\n"


def test_the_name_of_a_field_is_shown_and_not_obeyed(tmp_path, capsys):
    (data := tmp_path / "a.jsonl").write_text(r'{"\u001b]0;title\u0007": 1}')

    assert main(["inspect", "tokenizer=bytes", f"data.train={data}"]) == 2
    assert r"among \x1b]0;title\x07." in capsys.readouterr().err


@pytest.mark.parametrize("words", [[CODES], ["recipes", f"--{CODES}"], ["inspect", "--rows", CODES]])
def test_a_refused_argument_is_shown_and_not_obeyed(words, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert SPELT in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "terminal", "shown"),
    [("plot", True, SPELT), ("plot", False, SPELT), ("generate", True, SPELT), ("generate", False, CODES)],
)
def test_only_generated_text_that_goes_to_a_file_is_left_as_it_is(monkeypatch, command, terminal, shown):
    out = io.StringIO()
    out.isatty = lambda: terminal
    monkeypatch.setattr("sys.stdout", out)
    monkeypatch.setattr(f"samestep.cli.{command}.run", lambda args: print(CODES))

    assert main([command, "run"]) == 0
    assert out.getvalue() == f"{shown}\n"
