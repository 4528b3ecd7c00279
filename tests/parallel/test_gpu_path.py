"""What costs a GPU memory or speed under a layout, and would not show in the run's numbers."""

import sys
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from samestep import train, verify
from samestep.model import spec
from tests.launching import launch, recipe_file
from tests.tiny import assert_same_run, record_of, tiny_recipe

pytestmark = pytest.mark.slow


def on_two_processes(config, recipe, folder, *checks):
    path = recipe_file(recipe, folder / "recipe.yaml")
    done = launch(config, "-m", "tests.parallel.test_gpu_path", path, *(check.__name__ for check in checks))
    assert done.returncode == 0, done.stderr[-6000:]
    return done


@contextmanager
def watching(look):
    """`look` gets each block that is called, but for those of the stand-in that shows a model's behaviour."""
    stock, observe = GPT2Block.forward, spec.observe

    def forward(self, *args, **kwargs):
        look(self)
        return stock(self, *args, **kwargs)

    def unwatched(*args):
        with patch.object(GPT2Block, "forward", stock):
            return observe(*args)

    with patch.object(GPT2Block, "forward", forward), patch.object(spec, "observe", unwatched):
        yield


def gradients_are_views_of_ddps_buckets(recipe):
    seen = set()

    def look(block):
        if torch.is_grad_enabled():
            seen.update(
                p.grad is not None and p.grad.untyped_storage().nbytes() > p.nbytes
                for p in block.parameters()
            )

    with watching(look):
        train(recipe)
    assert seen == {True}


def verify_frees_the_layouts_model_before_its_reference(recipe):
    models = []

    def look(block):
        if block.attn.layer_idx == 0 and not (models and models[-1]() is block):
            assert [found() for found in models] == [None] * len(models)
            models.append(weakref.ref(block))

    with watching(look):
        assert verify(recipe, {"train.compile": False}, steps=1).passed
    assert len(models) == (1 if torch.distributed.get_rank() else 3)


def trains_with_dynamo_alone(recipe):
    stock = torch.compile
    torch.compile = lambda *function, options=None, **keys: stock(*function, **keys | {"backend": "eager"})
    train(recipe)


def test_ddp_holds_its_gradients_once_and_verify_one_model_at_a_time(tmp_path, text):
    checks = gradients_are_views_of_ddps_buckets, verify_frees_the_layouts_model_before_its_reference
    on_two_processes("cpu_ddp", tiny_recipe(tmp_path / "run", text), tmp_path, *checks)


def test_verify_holds_one_model_at_a_time_under_fsdp(tmp_path, text):
    recipe = tiny_recipe(tmp_path / "run", text)
    on_two_processes("cpu_fsdp", recipe, tmp_path, verify_frees_the_layouts_model_before_its_reference)


def test_zero_3_says_why_its_blocks_run_eagerly(tmp_path, text):
    pytest.importorskip("deepspeed")
    recipe = tiny_recipe(tmp_path / "zero", text, train__compile=True)
    checks = trains_with_dynamo_alone, verify_frees_the_layouts_model_before_its_reference
    done = on_two_processes("cpu_zero3", recipe, tmp_path, *checks)

    reason = record_of(tmp_path / "zero")["fallbacks"]["compiled_blocks"]
    assert reason.startswith("3 blocks, from block 0, did not compile: ")
    assert "DeepSpeed" in reason
    assert done.stderr.count(f"warning: compiled_blocks: {reason}") == 1
    assert not record_of(tmp_path / "zero")["compiled"]
    train(recipe, {"run_dir": tmp_path / "one", "train.compile": False})
    assert_same_run(tmp_path / "zero", tmp_path / "one")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](sys.argv[1])
