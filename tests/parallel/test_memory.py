"""Under a layout that shards the weights, no process ever holds them all."""

import sys
from pathlib import Path

import pytest
from transformers import GPT2Config, GPT2LMHeadModel

from samestep import train
from tests.launching import launch, recipe_file
from tests.tiny import tiny_recipe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of memory")

DEEP = {"n_layer": 24, "n_head": 8, "n_embd": 768, "n_positions": 16, "vocab_size": 384}
DEEP_BYTES = 4 * 12 * 24 * 768**2


@pytest.mark.parametrize(
    ("config", "stages", "pretrained"),
    [("cpu_zero3", 1, True), ("cpu_fsdp", 1, False), ("cpu_ddp", 2, True)],
    ids=["zero3", "fsdp", "pipeline"],
)
def test_no_process_grows_by_the_whole_model(tmp_path, text, config, stages, pretrained):
    """Only biases train, so the frozen weights are nearly all that there is to hold."""
    model = {"model__config": DEEP}
    if pretrained:
        GPT2LMHeadModel(GPT2Config(**DEEP)).save_pretrained(tmp_path / "base")
        model = {"model__pretrained": tmp_path / "base"}
    keys = {
        "tuning__method": "bias",
        "parallel__pipeline_stages": stages,
        "train": {"batch_tokens": 32, "micro_batch_size": 1, "stop_at_step": 2},
        "eval__tokens": 16,
    }
    recipe_file(tiny_recipe(tmp_path / "tiny", text, **keys), tmp_path / "tiny.yaml")
    recipe_file(tiny_recipe(tmp_path / "deep", text, **keys | model), tmp_path / "deep.yaml")

    done = launch(config, "-m", "tests.parallel.test_memory", tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    first, second = (int(path.read_text()) for path in tmp_path.glob("growth-*"))
    assert 0.4 * DEEP_BYTES < min(first, second) <= max(first, second) < 0.9 * DEEP_BYTES


if __name__ == "__main__":
    import os

    def status(key):  # ru_maxrss would count the launcher's peak too
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])

    folder = Path(sys.argv[1])
    train(folder / "tiny.yaml")  # so that the libraries are loaded
    before = status("VmRSS")
    train(folder / "deep.yaml")
    (folder / f"growth-{os.environ['RANK']}").write_text(str(status("VmHWM") - before))
