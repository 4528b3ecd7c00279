"""Whatever a checkpoint's index or a run's records hold, reading them gives a result or a refusal."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samestep.checkpoint.reading import INDEX, Checkpoint, Damaged, index_checksum
from samestep.checkpoint.run_folder import cut_after, open_run
from samestep.errors import InputError
from tests.fuzzing import ODD_VALUES, byte_edits, changed, edited, fuzzed, with_one_odd_value

RUN = next((Path(__file__).parents[1] / "fixtures" / "run-v1").rglob("run.json")).parent
INDEX_FILE = next(RUN.rglob(INDEX))
WRITTEN = json.loads(INDEX_FILE.read_bytes())
WEIGHT = "transformer.wte.weight"
# Without most of its many like entries, so that each kind of entry is tried often.
BRIEF = changed(WRITTEN, ["state", "recipe"], {}) | {"tensors": {WEIGHT: WRITTEN["tensors"][WEIGHT]}}
BRIEF = changed(BRIEF, ["state", "identity", "model_config"], {})
RECORD = json.loads((RUN / "run.json").read_bytes())


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RUN, tmp_path / "run")


@pytest.fixture
def folder(run):
    return run / INDEX_FILE.parent.relative_to(RUN)


def opened(folder, index):
    (folder / INDEX).write_text(json.dumps(index | {"xxh3": index_checksum(index)}))
    return Checkpoint.open(folder)


@fuzzed(100)
@given(edits=byte_edits(within=INDEX_FILE.stat().st_size))
def test_a_damaged_index_is_never_taken_for_whole(folder, edits):
    (folder / INDEX).write_bytes(edited(INDEX_FILE.read_bytes(), edits))
    with suppress(InputError):
        assert Checkpoint.open(folder).index == WRITTEN


@fuzzed(300)
@given(index=with_one_odd_value(BRIEF))
def test_an_index_with_a_right_checksum_gives_the_right_weights_or_none(folder, index):
    with suppress(InputError):
        checkpoint = opened(folder, index)
        if not checkpoint.damage():
            assert checkpoint.state["progress"]["step"] >= 0
            assert checkpoint.weight(WEIGHT).equal(Checkpoint.open(INDEX_FILE.parent).weight(WEIGHT))


@pytest.mark.parametrize("name", ["../run.json", "/run.json", "stock/../../run.json"])
def test_an_index_names_no_file_outside_its_checkpoint(folder, name):
    with pytest.raises(Damaged, match="no valid files"):
        opened(folder, changed(WRITTEN, ["files", name], {"bytes": 1, "xxh3": ""}))


@pytest.mark.parametrize("content", ["[" * 100_000, '{"format_version": Infinity}', "null", ""], ids=len)
def test_what_is_no_record_at_all_is_refused(run, folder, content):
    for path in (folder / INDEX, run / "run.json", run / "metrics.jsonl"):
        path.write_text(content + "\n")

    with pytest.raises(Damaged):
        Checkpoint.open(folder)
    with pytest.raises(InputError, match="damaged"):
        open_run(run)
    assert cut_after(run / "metrics.jsonl", 1) is None


@fuzzed(150)
@given(record=with_one_odd_value(RECORD | {"recipe": {"seed": 0}, "identity": {"data": ""}}))
def test_any_record_of_a_run(run, record):
    (run / "run.json").write_text(json.dumps(record))
    with suppress(InputError):
        found = open_run(run).record()
        assert isinstance(found["steps"], int)
        assert isinstance(found["run_id"] + found["status"], str)
        assert repr(found["identity"]["data"]) == repr(record["identity"]["data"])
        open_run(run).recipe()


@fuzzed(50)
@given(steps=st.lists(ODD_VALUES, max_size=3))
def test_any_lines_of_metrics(run, steps):
    (run / "metrics.jsonl").write_text("".join(json.dumps({"step": step}) + "\n" for step in steps))
    cut_after(run / "metrics.jsonl", 2)
    assert all(line["step"] <= 2 for line in open_run(run).metrics())
