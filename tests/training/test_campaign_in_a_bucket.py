"""A whole campaign: two phases from a bucket, garbage, a lost disk, and another layout."""

import os
import shutil

import pytest

from samestep import train
from tests.buckets import bucket, s3_server  # noqa: F401
from tests.garbage import planted_recipe, write_planted
from tests.launching import Launched
from tests.tiny import assert_same_run, record_of


@pytest.mark.slow
def test_it_equals_the_undisturbed_run(tmp_path, bucket, monkeypatch):  # noqa: F811
    files = (
        write_planted(tmp_path / "web.npy", range(21, 33)),
        write_planted(tmp_path / "books.npy", steps=150),
    )

    def recipe(name, web, books, **keys):
        phase = {"start": 30, "data": {"train": str(books), "seq_len": 32}}
        usual = {"train__steps": 36, "guard__spikes": "rollback", "phases": [phase], "optim__lr": 0.005}
        return planted_recipe(tmp_path / name, web, eval__tokens=0, **usual | keys)

    undisturbed = train(recipe("undisturbed", *files)).run_dir
    assert record_of(undisturbed)["skips"]

    urls = [bucket.upload(file, file.name) for file in files]
    disturbed = recipe("run", *urls, checkpoint__mirror=f"{bucket.url}/mirror")
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    assert (
        train(disturbed, {"train.stop_at_step": 25}).status == "stopped"
    )  # in the garbage, before the rollback

    for lost in ("run", "cache"):
        shutil.rmtree(tmp_path / lost)
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    with Launched("cpu_fsdp", tmp_path) as launched:
        launched.train(disturbed)
        assert "Fetched step 25" in launched.close().stderr

    record = record_of(tmp_path / "run")
    assert (record["layout"], record["skips"]) == ("fsdp", record_of(undisturbed)["skips"])
    assert_same_run(tmp_path / "run", undisturbed)
