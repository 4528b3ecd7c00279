"""Wherever only a path works, a URL is refused, and nothing is made in its name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import samestep
from samestep.checkpoint.run_folder import open_run
from samestep.cli import main
from samestep.files import require_writable, user_path

URL = "s3://bucket/x"
RUN = Path(__file__).parent / "fixtures" / "run-v1"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name", [URL, "GS://b", "file:///tmp/x", "git+ssh://h/x", "simplecache::s3://b/x", " s3://b", Path(URL)]
)
def test_a_url_is_no_path(name):
    with pytest.raises(samestep.InputError, match="is a URL"):
        user_path(name)
    with pytest.raises(samestep.InputError, match=r"^--out: .* is a URL"):
        require_writable(Path(name), "--out")


@pytest.mark.parametrize("name", ["runs/12:30/a", "a:b", "C:/data", "./s3://b", "runs/s3://b", "old:/a"])
def test_a_colon_alone_makes_no_url(name):
    Path("old:").mkdir()
    assert user_path(name) == Path(name)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, URL) for key in ["run_dir", "tokenizer", "model.pretrained", "eval.hellaswag"]),
        *((key, URL) for key in ["data.chat.template"]),
        ("data.train", {"path": URL, "fetch": "pydoc"}),
        ("data.train", {"hub": URL}),
    ],
)
def test_a_recipe_refuses_a_url_by_key(key, value):
    with pytest.raises(samestep.InputError, match=f"^{key}: {URL} is a URL"):
        samestep.load_recipe("quickstart", {key: value})


@pytest.mark.parametrize(
    "url", ["https://127.0.0.1/x", "simplecache::s3://b/x", "s3:/b/x", "s3://", "S3://b"]
)
def test_a_source_takes_only_the_urls_of_object_storage(url):
    for key in ("data.train", "data.val"):
        with pytest.raises(samestep.InputError, match=f"^{key}: .* s3://, gs://, hf://"):
            samestep.load_recipe("quickstart", {key: url})
    with pytest.raises(samestep.InputError, match=r"data.train: .* s3://"):
        samestep.load_recipe("quickstart", {"phases": [{"start": 5, "data": {"train": url}}]})


@pytest.mark.parametrize(
    "url", [URL, "gs://b/train_0?.npy", "hf://datasets/org/name@v1/x", "s3://b/12:30/a@b"]
)
def test_a_source_may_be_a_url(url):
    assert samestep.load_recipe("quickstart", {"data.train": url}).data.train[0].path == url


@pytest.mark.parametrize("key", ["data.train", "checkpoint.mirror", "tokenizer", "run_dir"])
@pytest.mark.parametrize(
    "url",
    [
        "s3://id:hunter2@b/x",
        "s3://id:hun/ter2@b/x",
        "hf://hf_hunter2@datasets/o/n",
        "s3://b/x?X-Amz-Signature=hunter2",
    ],
)
def test_credentials_in_a_url_are_refused_and_not_repeated(key, url):
    with pytest.raises(samestep.InputError, match=rf"^{key}: .*\*\*\*") as refusal:
        samestep.load_recipe("quickstart", {key: url})
    assert "hun" not in str(refusal.value) and "ter2" not in str(refusal.value)


def test_the_address_of_a_hub_page_gets_its_own_advice():
    with pytest.raises(samestep.InputError, match="ORG/NAME"):
        samestep.load_recipe("quickstart", ["model.pretrained=https://huggingface.co/org/name"])


@pytest.mark.parametrize(
    "words",
    [
        "train URL",
        "train run_dir=URL",
        "prepare URL --out out --tokenizer bytes",
        "prepare TEXT --out URL --tokenizer bytes",
        "prepare TEXT --out out --tokenizer URL",
        "train-tokenizer URL --out out",
        "train-tokenizer TEXT --out URL",
        "export URL --out out",
        "export RUN --out URL",
        "import URL --out out",
        "import TEXT --out URL",
        "plot URL",
        "plot RUN --out URL.png",
        "push URL org/name",
        "generate URL",
        "eval URL --task loss --data TEXT",
        "eval RUN --task loss --data URL",
        "eval RUN --data URL",
    ],
)
def test_a_command_refuses_a_url(words, text, capsys):
    run = next(RUN.rglob("run.json")).parent
    named = {"URL": URL, "URL.png": f"{URL}.png", "run_dir=URL": f"run_dir={URL}", "TEXT": text, "RUN": run}

    assert main([str(named.get(word, word)) for word in words.split()]) == 2
    assert "is a URL" in capsys.readouterr().err
    assert not Path("s3:").exists()


def test_the_config_of_an_import_is_no_url():
    save_file({"model.norm.weight": np.ones(4, "f4")}, "a.safetensors")
    with pytest.raises(samestep.InputError, match="is a URL"):
        samestep.import_checkpoint("a.safetensors", "out", config=URL, tokenizer="bytes")


def test_a_mapping_and_the_cache_refuse_one_too(text, monkeypatch):
    with pytest.raises(samestep.InputError, match=r"^run_dir: .* is a URL"):
        samestep.train({"run_dir": URL, "data": {"train": str(text)}})

    monkeypatch.setenv("SAMESTEP_CACHE", URL)
    with pytest.raises(samestep.InputError, match=r"SAMESTEP_CACHE: .* is a URL"):
        samestep.inspect({"tokenizer": "bytes", "data": {"train": str(text)}})
    assert not any(Path().iterdir())


def test_a_run_that_once_went_to_a_folder_named_after_a_url_still_opens():
    folder = shutil.copytree(next(RUN.rglob("run.json")).parent, Path(URL))
    record = json.loads((folder / "run.json").read_text())
    record["recipe"]["run_dir"] = URL
    (folder / "run.json").write_text(json.dumps(record))

    assert user_path(open_run("s3:/bucket/x").recipe().run_dir) == folder
    assert samestep.load_recipe(record["recipe"]).run_dir == URL  # as a resume compares it
