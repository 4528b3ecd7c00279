"""A step that runs out of memory is taken again in smaller micro-batches, or the size to set is named."""

import gc
import os
import sys
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from samestep import TrainingError, load_recipe, train, verify
from tests.launching import launch, recipe_file
from tests.tiny import assert_same_run, record_of, tiny_recipe

MODULE = "tests.training.test_out_of_memory"
AUTO = {"micro_batch_size": "auto", "device": "cpu"}


def exhausted(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")


@contextmanager
def room_for(rows, phase="forward", after=0, fail=exhausted):
    """The middle block runs out of memory on more than `rows` rows, once it has had `after` such calls."""
    stock, calls = GPT2Block.forward, []

    def forward(self, hidden, *args, **kwargs):
        in_phase = torch.is_grad_enabled() or phase == "scoring"
        if in_phase and len(hidden) > rows and self.attn.layer_idx == 1:
            calls.append(len(hidden))
            if len(calls) > after and phase == "backward":
                hidden.register_hook(fail)
            elif len(calls) > after:
                fail()
        return stock(self, hidden, *args, **kwargs)

    with patch.object(GPT2Block, "forward", forward):
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, text):
    return train(tiny_recipe(tmp_path_factory.mktemp("unbroken") / "run", text, train=AUTO)).run_dir


@pytest.mark.parametrize(("phase", "after"), [("forward", 0), ("backward", 2), ("scoring", 0)])
def test_the_step_is_taken_again_with_fewer_rows(tmp_path, text, unbroken, capsys, phase, after):
    with room_for(2, phase, after):
        train(tiny_recipe(tmp_path, text, train=AUTO))

    assert (record_of(unbroken)["micro_batch_size"], record_of(tmp_path)["micro_batch_size"]) == (7, 2)
    assert f"warning: step {after + 1} ran out of memory with 7 rows" in capsys.readouterr().err
    assert_same_run(tmp_path, unbroken)


def test_a_resumed_run_keeps_the_smaller_size(tmp_path, text, unbroken, capsys):
    with room_for(4):
        train(tiny_recipe(tmp_path, text, train=AUTO | {"stop_at_step": 2}))
        capsys.readouterr()
        train(tiny_recipe(tmp_path, text, train=AUTO))

    assert "out of memory" not in capsys.readouterr().err
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("size", "room", "advice"),
    [
        (4, 3, "with 4 rows at a time. Set train.micro_batch_size=2 or"),
        ("auto", 0, "Set train.activation_check"),
    ],
)
def test_a_size_that_was_given_or_cannot_shrink_ends_the_run(tmp_path, text, size, room, advice):
    with room_for(room), pytest.raises(TrainingError, match=advice):
        train(tiny_recipe(tmp_path, text, train=AUTO | {"micro_batch_size": size}))
    assert record_of(tmp_path)["status"] == "failed"
    assert advice in record_of(tmp_path)["error"]


def test_the_allocators_own_refusal_counts(tmp_path, text, unbroken):
    with room_for(4, fail=lambda: torch.empty(1 << 60, dtype=torch.uint8)):
        train(tiny_recipe(tmp_path, text, train=AUTO))
    assert record_of(tmp_path)["micro_batch_size"] == 4
    assert_same_run(tmp_path, unbroken)


def test_verify_sizes_its_fp32_reference_to_fit_and_frees_each_model(tmp_path, text, monkeypatch):
    from samestep.parallel import memory
    from samestep.parallel.launch import Launch
    from samestep.parallel.micro_batching import micro_batching
    from samestep.training.job import open_job

    recipe = tiny_recipe(tmp_path, text, train=AUTO | {"precision": "bf16", "batch_tokens": 64 * 16})
    monkeypatch.setitem(memory.RUNTIME_BYTES, "cpu", 0)
    monkeypatch.setitem(memory.ENOUGH_TOKENS, "cpu", 64 * 16)
    monkeypatch.setattr(memory.MemoryModel, "_head_bytes", lambda *_: 0)
    job = open_job(recipe, Launch("single", 1, "cpu", "bf16"))
    capacity = (
        job.memory_model().estimate(micro_batching(recipe, job.launch, 64)).total / memory.USABLE_SHARE + 1
    )
    for module in ("training.agreement", "planning.verify"):
        monkeypatch.setattr(f"samestep.{module}.capacity_of", lambda _: capacity)

    stock, rows, blocks = GPT2Block.forward, {}, weakref.WeakSet()

    def forward(self, hidden, *args, **kwargs):
        blocks.add(self)
        assert len(blocks) <= 3
        rows[torch.is_autocast_enabled("cpu")] = len(hidden)
        return stock(self, hidden, *args, **kwargs)

    monkeypatch.setattr(GPT2Block, "forward", forward)
    gc.disable()  # verify cannot count on a collection that happens to come
    try:
        assert verify(recipe, steps=1).passed
    finally:
        gc.enable()
    assert rows == {True: 64, False: 32}


# Which process runs out, the rows that it has room for, in which phase, and after how many calls. Each
# has four rows a step, so these strike in a step's only micro-batch, in an early one and in the last.
ON_ONE_PROCESS = [(1, 2, "forward", 0), (0, 2, "backward", 1), (1, 1, "backward", 0), (0, 1, "forward", 2)]


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 3])
def test_under_ddp_all_take_the_step_again_when_one_runs_out(tmp_path, text, processes):
    recipe = tiny_recipe(tmp_path / "one", text, train=AUTO | {"batch_tokens": 16 * 4 * processes})
    path = recipe_file(recipe, tmp_path / "recipe.yaml")
    done = launch("cpu_ddp", "-m", MODULE, path, flags=["--num_processes", processes], timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]

    train(recipe)
    for index, (_, room, *_) in enumerate(ON_ONE_PROCESS):
        assert record_of(tmp_path / str(index))["micro_batch_size"] == room
        assert_same_run(tmp_path / str(index), tmp_path / "one")


@pytest.mark.slow
def test_a_layout_that_cannot_take_the_step_again_names_the_size(tmp_path, text):
    path = recipe_file(tiny_recipe(tmp_path / "run", text, train=AUTO), tmp_path / "recipe.yaml")
    done = launch("cpu_fsdp", "-m", MODULE, path, timeout=600)
    assert done.returncode != 0
    assert "out of memory with 4 rows at a time. Set train.micro_batch_size=2 or" in done.stderr


if __name__ == "__main__":
    for index, (rank, *fault) in enumerate(ON_ONE_PROCESS):
        with room_for(*fault) if os.environ["RANK"] == str(rank) else room_for(99):
            train(load_recipe(sys.argv[1], {"run_dir": Path(sys.argv[1]).parent / str(index)}))
