import pytest
import torch
from torch.nn import functional

from samestep.model import head as head_module
from samestep.model.head import Head
from samestep.model.transform import PLAIN, Transform

TRANSFORMS = [PLAIN, Transform(0.3), Transform(cap=1.5), Transform(2.0, 3.0, 150)]


def tensors(tokens=300, spread=1.0, highest=203):
    generator = torch.Generator().manual_seed(0)
    shapes = [(tokens, 16), (203, 16), (203,)]
    leaves = [(torch.randn(shape, generator=generator) * spread).requires_grad_() for shape in shapes]
    return *leaves, torch.randint(highest, (tokens,), generator=generator)


def logits_of(leaves, transform):
    logits = functional.linear(*leaves).double()[:, : transform.vocabulary] * transform.scale
    return transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(head_module.CHUNK_LOGITS, "cpu", 1)  # 128 tokens, so the last chunk is short
    monkeypatch.setattr(head_module, "_CAPPED_LOGITS", 50 * 203)


@pytest.mark.parametrize(
    ("dtype", "spread", "tolerance"),
    [
        (torch.float32, 1, 1e-5),
        (torch.float32, 30, 1e-4),
        (torch.bfloat16, 0.5, 2e-2),
        (torch.float16, 0.5, 3e-3),
    ],
)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_loss_and_gradients_equal_the_full_logits(dtype, spread, tolerance, transform):
    # Far beyond a cap, its derivative is all rounding.
    hidden, weight, bias, targets = tensors(
        spread=min(spread, 3) if transform.cap else spread, highest=transform.vocabulary or 203
    )
    leaves = hidden, weight, bias
    expected = functional.cross_entropy(logits_of(leaves, transform), targets, reduction="sum") * 0.25
    found = Head(weight, bias, dtype, transform=transform).loss(hidden, targets, 0.25) * 0.25

    assert found.dtype == torch.float32
    assert found.item() == pytest.approx(expected.item(), rel=tolerance)
    for ours, theirs in zip(
        *(torch.autograd.grad(3 * loss, leaves) for loss in (found, expected)), strict=True
    ):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_the_loss_scale_keeps_small_gradients_alive_in_fp16():
    hidden, weight, _, targets = tensors(spread=0.3)
    expected = torch.autograd.grad(
        functional.cross_entropy(hidden @ weight.T, targets, reduction="sum"), weight
    )[0]

    def error(scale):
        loss = Head(weight, None, torch.float16).loss(hidden, targets, scale) * scale
        return (torch.autograd.grad(loss, weight)[0] / scale - expected).norm() / expected.norm()

    assert error(1e-6 * 65536) < 2e-3 < error(1e-6)


def test_no_trained_token_gives_zero_and_zero_gradients():
    hidden, weight, bias, targets = tensors(tokens=0)
    loss = Head(weight, bias, torch.float32).loss(hidden, targets, 1.0)
    loss.backward()
    assert loss == 0
    assert not weight.grad.any()


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_full_logits_are_never_held(transform):
    hidden, weight, _, targets = tensors(tokens=2000, highest=150)
    with torch.profiler.profile(profile_memory=True) as profile:
        Head(weight, None, torch.float32, transform=transform).loss(hidden, targets, 1.0).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2000 * 203 * 4 / 10


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)]
)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_tokens_scores_and_their_gradients_equal_the_full_logits(dtype, tolerance, transform):
    hidden, weight, bias, targets = tensors(spread=0.5, highest=transform.vocabulary or 203)
    leaves = hidden, weight, bias
    logits = logits_of(leaves, transform)
    expected = logits.log_softmax(1)[range(len(targets)), targets], logits.logsumexp(1)
    found = Head(weight, bias, dtype, transform=transform).scores(hidden, targets)

    def gradients(logprobs, logsumexp):
        return torch.autograd.grad((logprobs.square() + logsumexp.sin()).sum(), leaves)

    for ours, theirs in zip([*found, *gradients(*found)], [*expected, *gradients(*expected)], strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_each_tokens_scores_hold_no_full_logits_either():
    hidden, weight, _, targets = tensors(tokens=2000)
    kept = []
    with (
        torch.profiler.profile(profile_memory=True) as profile,
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t),
    ):
        torch.stack(Head(weight, None, torch.float32).scores(hidden, targets)).sum().backward()
    assert max(sum(kept), *(event.self_cpu_memory_usage for event in profile.events())) < 2000 * 203 * 4 / 10
