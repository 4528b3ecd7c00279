import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from samestep import InputError
from samestep.parallel.stages import balance


def meta_model(arch, **config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(arch, **config))


def test_the_last_stage_has_fewer_blocks_for_its_head():
    stages = balance(meta_model("gpt2"), 2, 1024)  # GPT-2's head costs about five blocks
    assert [stage.blocks for stage in stages] == [range(8), range(8, 12)]
    assert stages[0].share == pytest.approx(0.5, abs=0.04)


def test_every_block_lies_in_one_stage():
    stages = balance(meta_model("gpt_neox"), 8, 128)
    assert [block for stage in stages for block in stage.blocks] == list(range(44))
    assert max(stage.share for stage in stages) < 1.1 / 8


def test_too_many_stages_and_other_architectures_are_refused():
    with pytest.raises(InputError, match="more than the model's 2 blocks"):
        balance(meta_model("gpt2", n_layer=2), 4, 16)
    with pytest.raises(InputError, match="not opt"):
        balance(meta_model("opt"), 2, 16)
