import gc
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.launching import CLOSING_PLOT

# Set before torch loads. Tests run side by side, and threads that compete for cores are very slow.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
_STARTUP = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _STARTUP]))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile the package anew

SAMPLES = Path(os.environ.get("SAMESTEP_SAMPLES") or Path(__file__).resolve().parents[2] / "shared" / "data")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SAMESTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _no_closing_plots():
    """Drawing loss.png is half of a tiny run's time. Commands in processes of their own still do it."""
    if CLOSING_PLOT.rpartition(".")[0] not in sys.modules:  # these tests do not train, so spare them torch
        yield
        return
    with mock.patch(CLOSING_PLOT):
        yield


@pytest.fixture
def closing_plot(monkeypatch):
    """The runs of this test draw their loss.png."""
    from samestep import plot

    monkeypatch.setattr(CLOSING_PLOT, plot)


@pytest.fixture(scope="session")
def samples():
    """The folder of public sample files, which is no part of the repository."""
    if not SAMPLES.is_dir():
        pytest.skip("no sample data; set SAMESTEP_SAMPLES")
    return SAMPLES


def pytest_collection_finish():
    gc.freeze()  # the libraries are imported by now, and each full collection would go through all of them


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and os.environ.get("SAMESTEP_TEST_DEVICE") != "cpu":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    from tests.tiny import write_text

    return write_text(tmp_path_factory.mktemp("text") / "words.txt")


@pytest.fixture(scope="session")
def replies(tmp_path_factory):
    from tests.tiny import write_chat

    return write_chat(tmp_path_factory.mktemp("replies") / "replies.jsonl")


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    from tests.tiny import write_pairs

    return write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A base model's folder."""
    from tests.tiny import save_base

    return save_base(tmp_path_factory.mktemp("llama"), num_hidden_layers=2, max_position_embeddings=160)
