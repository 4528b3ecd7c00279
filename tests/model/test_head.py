import pytest
import torch
from torch.nn import functional

from samestep.model import head as head_module
from samestep.model.head import Head


def tensors(tokens=300, spread=1.0):
    generator = torch.Generator().manual_seed(0)
    shapes = [(tokens, 16), (203, 16), (203,)]
    leaves = [(torch.randn(shape, generator=generator) * spread).requires_grad_() for shape in shapes]
    return *leaves, torch.randint(203, (tokens,), generator=generator)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(head_module.CHUNK_LOGITS, "cpu", 1)  # 128 tokens, so the last chunk is short


@pytest.mark.parametrize(
    ("dtype", "spread", "tolerance"),
    [
        (torch.float32, 1, 1e-5),
        (torch.float32, 30, 1e-4),
        (torch.bfloat16, 0.5, 2e-2),
        (torch.float16, 0.5, 3e-3),
    ],
)
def test_loss_and_gradients_equal_the_full_logits(dtype, spread, tolerance):
    hidden, weight, bias, targets = tensors(spread=spread)
    leaves = hidden, weight, bias
    expected = functional.cross_entropy(functional.linear(*leaves).double(), targets, reduction="sum") * 0.25
    found = Head(weight, bias, dtype).loss(hidden, targets, 0.25) * 0.25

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


def test_the_full_logits_are_never_held():
    hidden, weight, _, targets = tensors(tokens=2000)
    with torch.profiler.profile(profile_memory=True) as profile:
        Head(weight, None, torch.float32).loss(hidden, targets, 1.0).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2000 * 203 * 4 / 10


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)]
)
def test_each_tokens_scores_and_their_gradients_equal_the_full_logits(dtype, tolerance):
    hidden, weight, bias, targets = tensors(spread=0.5)
    leaves = hidden, weight, bias
    logits = functional.linear(*leaves).double()
    expected = logits.log_softmax(1)[range(len(targets)), targets], logits.logsumexp(1)
    found = Head(weight, bias, dtype).scores(hidden, targets)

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
