import pytest
import torch
from safetensors.torch import load_file

from samestep import train
from samestep.config.training import Optim
from samestep.optim import adamw_8bit
from samestep.optim.adamw_8bit import AdamW8bit
from samestep.optim.muon import Sharing
from samestep.optim.optimizer import Piece
from tests.tiny import assert_same_run, curve, tiny_recipe

SETTINGS = {"lr": 0.01, "weight_decay": 0.1}


def in_8_bits(weight, betas):
    pieces, sizes = [Piece("w", weight)], {"w": weight.numel()}
    return AdamW8bit(
        [{"params": [weight], **SETTINGS}], Optim(betas=betas), pieces, sizes, Sharing(), weight.device
    )


def moved(make, gradients):
    weight = torch.nn.Parameter(torch.ones_like(gradients[0]))
    optimizer = make(weight)
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach() - 1


@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.9, 0.999)])
def test_it_stays_as_near_to_adamw_as_bitsandbytes_does(monkeypatch, betas):
    from bitsandbytes.optim import AdamW8bit as Theirs

    monkeypatch.setattr(adamw_8bit, "_BLOCKS_AT_ONCE", 7)
    torch.manual_seed(0)
    sizes = torch.randn(33, 131).exp()
    gradients = (torch.randn(60, 33, 131) + 0.3 * torch.randn(33, 131)) * sizes

    exact = moved(lambda weight: torch.optim.AdamW([weight], betas=betas, **SETTINGS), gradients)
    ours, theirs = (
        (moved(make, gradients) - exact).norm() / exact.norm()
        for make in (
            lambda weight: in_8_bits(weight, betas),
            lambda weight: Theirs([weight], betas=betas, **SETTINGS),
        )
    )
    assert 0 < ours < theirs


def test_a_weight_that_gets_no_more_gradient_comes_to_rest():
    gradients = torch.ones(200, 2)
    gradients[1:, 0] = 0
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = in_8_bits(weight, (0.9, 0.95))
    for weight.grad in gradients:
        optimizer.step()
    assert optimizer.state[weight]["exp_avg"].tolist() == [0, 127]


def test_a_run_holds_a_byte_for_each_moment_and_resumes_to_the_bit(tmp_path, text):
    recipe = tiny_recipe(tmp_path / "run", text, optim__name="adamw_8bit", model__config__n_layer=1)
    train(recipe, {"train.stop_at_step": 2})
    stored = load_file(tmp_path / "run/checkpoints/step-00000002/part-00000.safetensors")
    weights, state = (
        sum(t.nbytes for key, t in stored.items() if key.startswith("weight") == one) for one in (True, False)
    )
    assert state == pytest.approx(weights / 2, rel=0.05)

    train(recipe)
    train(recipe, {"run_dir": tmp_path / "unbroken"})
    train(recipe, {"run_dir": tmp_path / "exact", "optim.name": "adamw"})
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", tolerance=0)
    assert curve(tmp_path / "run", "loss") == pytest.approx(curve(tmp_path / "exact", "loss"), rel=1e-3)
