import pytest
import torch

from samestep import InputError
from samestep.model.scorer import LocalScorer
from samestep.model.soundness import require_sound_attention
from tests.model.stock import stock_model

PRECISIONS = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("scale", [0.02, 0.5])
@pytest.mark.parametrize("arch", ["mixtral", "qwen2_moe"])
def test_sound_experts_pass(arch, scale, dtype):
    model = stock_model(arch, initializer_range=scale, hidden_size=128)
    require_sound_attention(LocalScorer(model, dtype), model, packed=True)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_untrained_experts_that_see_later_tokens_are_refused(dtype):
    model = stock_model("mixtral")
    for block in model.model.layers:
        block.self_attn.is_causal = False
    with pytest.raises(InputError, match="see later ones"):
        require_sound_attention(LocalScorer(model, dtype), model, packed=False)


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_untrained_experts_that_see_other_examples_are_refused(dtype):
    model = stock_model("mixtral")
    model.register_forward_pre_hook(
        lambda _, inputs, keys: (inputs, keys | {"use_cache": True}), with_kwargs=True
    )
    with pytest.raises(InputError, match="keep packed examples apart"):
        require_sound_attention(LocalScorer(model, dtype), model, packed=True)


def test_rounding_that_depends_on_a_tokens_place_is_not_taken_for_a_leak():
    model, noise = stock_model("mixtral"), torch.Generator().manual_seed(0)
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, inputs, output: output + 1e-3 * torch.randn(output.shape, generator=noise)
    )
    for _ in range(20):
        require_sound_attention(LocalScorer(model), model, packed=True)
