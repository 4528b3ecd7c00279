"""Heads with a scale or a soft cap, beside the stock model."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaForCausalLM

from samestep import load_recipe, plan
from samestep.model.behaviour import observe
from samestep.model.inputs import Inputs
from samestep.model.language_model import LanguageModel, StepLoss
from samestep.model.scorer import LocalScorer
from tests.model.stock import stock_model
from tests.tiny import CONFIGS, tiny_recipe

IDS, TARGETS = torch.randint(200, (2, 2, 24), generator=torch.Generator().manual_seed(0))
ONE = {"num_hidden_layers": 1}


class ByToken(StepLoss):
    def __call__(self, scores, batch):
        return -scores.logprobs.sum() + scores.logsumexp.square().sum() / 100


def assert_stock(model, *, chunked):
    """The head is first called on logits too small for any cap to show, and then on large ones."""
    head, calls = model.get_output_embeddings(), []
    head.weight.data.normal_(std=1e-7, generator=torch.Generator().manual_seed(0))
    language_model, scorer = LanguageModel(model, torch.float32), LocalScorer(model)
    with torch.no_grad():
        language_model.check_chunks(Inputs.of(IDS, TARGETS))
        head.weight.mul_(3e7)

    logits = model(IDS, use_cache=False).logits
    losses = functional.cross_entropy(logits.transpose(1, 2), TARGETS, reduction="none")
    head.register_forward_hook(lambda _, __, output: calls.append(output.numel()))
    torch.testing.assert_close(scorer.token_losses(IDS, TARGETS), losses)
    torch.testing.assert_close(scorer.next_logits(IDS), logits[:, -1], rtol=1e-5, atol=1e-4)

    by_token = losses.sum() + logits.logsumexp(2).square().sum() / 100
    for loss, expected in [(StepLoss(), losses.sum()), (ByToken(), by_token)]:
        found = language_model(Inputs.of(IDS, TARGETS), loss)
        assert found.item() == pytest.approx(expected.item(), rel=1e-5)
        ours, theirs = (
            torch.autograd.grad(one, model.parameters(), retain_graph=True, materialize_grads=True)
            for one in (found, expected)
        )
        ours, theirs = (nn.utils.parameters_to_vector(gradients) for gradients in (ours, theirs))
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert any(calls) != chunked


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("gemma2", {"head_dim": 8}),
        ("nanochat", {}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {}),
        ("minicpm3", {"dim_model_base": 8, "num_key_value_heads": 4}),  # scales the states before the head
    ],
)
def test_a_stock_scale_or_cap_is_taken_in_chunks(arch, keys):
    assert_stock(stock_model(arch, **ONE | keys), chunked=True)


def ending_in(last):
    class Ending(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = last(self, output.logits)
            return output

    model = stock_model("llama", **ONE)
    model.__class__ = Ending
    model.temperature = nn.Parameter(torch.ones(()))
    return model


@pytest.mark.parametrize(
    ("last", "chunked"),
    [
        (lambda _, x: 3 * (x / 7).tanh(), True),
        (lambda _, x: x.mul_(0.5), True),
        (lambda _, x: (x[..., :220] / 5).tanh() * 5, True),
        (lambda _, x: x.clamp(-20, 20), False),
        (lambda _, x: x.tanh().tanh(), False),
        (lambda _, x: x + x.tanh(), False),
        (lambda _, x: x.tanh() if x.abs().max() > 20 else x, False),
        (lambda model, x: x * model.temperature, False),
        (lambda _, x: x * (257 / x.shape[-1]), False),
    ],
    ids=["cap", "in place", "cut", "clamp", "two caps", "sum", "branch", "trained", "needs the shape"],
)
def test_only_a_scale_a_cap_and_a_cut_are_taken_in_chunks(last, chunked):
    assert_stock(ending_in(last), chunked=chunked)


@pytest.mark.parametrize(
    "last", [lambda model, x: x.tanh() if model.training else x, lambda _, x: x * (257 / x.shape[-1])]
)
def test_the_stand_in_finds_what_needs_full_logits(text, last):
    recipe = load_recipe({"run_dir": "unused", "data": {"train": str(text), "seq_len": 16}})
    found = observe(ending_in(last), recipe)
    assert found.streamlined
    assert found.transform is None


def test_plan_counts_full_logits_only_where_they_are_held(text):
    def activations(arch, **config):
        rows = {"data__seq_len": 64, "train__batch_tokens": 4096, "train__micro_batch_size": 64}
        sizes = CONFIGS["llama"] | ONE | {"vocab_size": 2**17}
        recipe = tiny_recipe("unused", text, model={"arch": arch, "config": sizes | config}, **rows)
        return plan(recipe).memory["activations"]

    logits = 4096 * 2**17 * 4
    assert activations("gemma2", head_dim=8) < logits / 10
    assert activations("bamba", attn_layer_indices=[0], z_loss_coefficient=0.1, mamba_n_heads=4) > logits
