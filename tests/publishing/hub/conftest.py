import json
import time
from types import SimpleNamespace

import pytest

from samestep.checkpoint.run_folder import RunFolder
from samestep.config import load_recipe
from tests.publishing.hub.stand_in import StandIn


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path_factory):
    """The stand-in, as the Hub of this process and its children. No test here sees a real login."""
    from huggingface_hub import constants

    server = StandIn()
    home = tmp_path_factory.mktemp("hf")
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (server.environment | {"HF_HOME": str(home)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    with server:
        yield server


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that this process would have waited between tries, in samestep or in the Hub's client."""
    asked = []
    clock = SimpleNamespace(sleep=asked.append, time=lambda: time.time())
    monkeypatch.setattr("samestep.publishing.connection.time", clock)
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    return asked


@pytest.fixture
def no_curve(monkeypatch):
    """Drawing takes most of a tiny upload's time."""
    monkeypatch.setattr("samestep.publishing.card._curve", lambda *arguments: [])


@pytest.fixture(scope="session")
def model():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


@pytest.fixture
def finished_run(tmp_path, model):
    """Makes the folder that a run of four steps leaves, but for its checkpoints."""

    def make(overrides=(), *, samples=(), scores=(), **record):
        run = RunFolder(tmp_path / "runs" / "tiny")
        recipe = {"run_dir": str(run.path), "data": {"train": [str(tmp_path / "corpus" / "plays.txt")]}}
        record = {
            "format_version": 1,
            "run_id": "0123",
            "status": "finished",
            "recipe": load_recipe(recipe, overrides).model_dump(mode="json"),
            "steps": 4,
            "parameters": 4080,
            "versions": {"torch": "2.13.0"},
            **record,
        }
        lines = [
            {"step": step, "tokens": 1000 * step, "loss": 5 - step / 2, "lr": 1e-3} for step in (1, 2, 3, 4)
        ]
        lines[1] |= {"val_loss": 4.25}
        lines[3] |= {"val_loss": 3.125, **dict(scores)}

        model.save_pretrained(run.model)
        run.record_file.write_text(json.dumps(record))
        run.metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        run.samples_file.write_text("".join(json.dumps(line) + "\n" for line in samples))
        return run

    return make
