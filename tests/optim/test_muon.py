import json
import math
from functools import partial

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from samestep import InputError, inspect, train
from samestep.checkpoint.reading import index_checksum
from samestep.optim.orthogonal import newton_schulz, quintics
from tests.plain import initial_model, plain_steps
from tests.tiny import EXPERTS, assert_same_run, tiny_recipe


def by_svd(matrix, iterations=5):
    """Newton-Schulz is a polynomial in the singular values."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values /= values.norm(4)
    for a, b, c in quintics(iterations):
        values = a * values + b * values**3 + c * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize("shape", [(32, 32), (16, 64), (64, 16)])
@pytest.mark.parametrize("decay", [1.0, 0.5])
def test_newton_schulz_keeps_the_singular_vectors(shape, decay):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)) * decay ** torch.arange(
        shape[1]
    )
    expected = torch.stack([by_svd(matrix) for matrix in matrices])
    torch.testing.assert_close(newton_schulz(matrices, 5, torch.float32), expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("iterations", "least", "dtype", "error"),
    [
        (1, 0.16, torch.float32, 0.35),
        (3, 0.01, torch.float32, 0.35),
        (3, 0.01, torch.bfloat16, 0.4),
        (5, 0.001, torch.float32, 0.2),
        (5, 0.004, torch.bfloat16, 0.25),
        (8, 0.001, torch.float32, 1e-3),
        (20, 0.001, torch.float32, 1e-3),
    ],
)
def test_newton_schulz_comes_near_the_polar_factor(iterations, least, dtype, error):
    """Each matrix has one large singular value, which sweeps past every turn of the first quintic."""
    draw = torch.Generator().manual_seed(0)
    left, right = torch.linalg.qr(torch.randn(2, 200, 48, 16, generator=draw)).Q
    values = torch.logspace(math.log10(least * 1.5), math.log10(0.4), 16).repeat(200, 1)
    values[:, -1] = torch.linspace(0.1, 1, 200)

    found = newton_schulz(left * values[:, None] @ right.mT * 1e-6, iterations, dtype)
    kept = torch.einsum("nik,nij,njk->nk", left, found, right)
    assert (kept - 1).abs().max() < error


def test_a_zero_gradient_gives_no_update():
    assert not newton_schulz(torch.zeros(2, 4, 8), 5, torch.float32).any()


def output_groups(name, outputs):
    """The outputs of each matrix that a weight holds."""
    rows = torch.arange(outputs)
    if "c_attn" in name:
        return rows.chunk(3)
    if "query_key_value" in name:  # three heads, each with 8 queries, 8 keys and 8 values
        return [rows[rows // 8 % 3 == part] for part in range(3)]
    return [rows]


@pytest.mark.parametrize("arch", ["gpt2", "llama", "gpt_neox"])
def test_steps_equal_a_plain_muon_beside_torchs_adamw(tmp_path, text, arch):
    muon = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.2}
    recipe = tiny_recipe(
        tmp_path / "run", text, arch, optim={"name": "muon", "muon": muon}, schedule__name="constant"
    )
    train(recipe)

    model, rows = initial_model(recipe, tmp_path), list(inspect(recipe, rows=28))
    hidden = {n: p for n, p in model.named_parameters() if p.ndim == 2 and (".h." in n or ".layers." in n)}
    rest = [p for n, p in model.named_parameters() if n not in hidden]
    groups = [{"params": [p], "weight_decay": 0.3 * (p.ndim == 2)} for p in rest]
    adam = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), eps=1e-6)
    momenta = dict.fromkeys(hidden, 0)

    for step in range(4):
        batch = rows[7 * step : 7 * step + 7]
        logits = model(torch.tensor([row.input_ids for row in batch])).logits
        functional.cross_entropy(logits.mT, torch.tensor([row.targets for row in batch])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        adam.step()
        for name, parameter in hidden.items():
            weight, gradient = (t.T if arch == "gpt2" else t for t in (parameter.data, parameter.grad))
            momenta[name] = 0.9 * momenta[name] + gradient
            ahead = gradient + 0.9 * momenta[name]
            weight *= 1 - 0.01 * 0.2
            for outputs in output_groups(name, len(weight)):
                weight[outputs] -= (
                    0.01 * max(1, len(outputs) / weight.shape[1]) ** 0.5 * by_svd(ahead[outputs])
                )
        model.zero_grad()

    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=5e-5)


class PlainMuon(torch.optim.AdamW):
    """Takes each matrix by itself, in the groups that say how theirs are stored."""

    @torch.no_grad()
    def step(self):
        for group in (group for group in self.param_groups if "transposed" in group):
            [parameter] = group["params"]
            group["sum"] = 0.95 * group.get("sum", 0) + parameter.grad
            ahead, parameter.grad = parameter.grad + 0.95 * group["sum"], None
            stacks = [tensor.view(-1, *tensor.shape[-2:]) for tensor in (parameter, ahead)]
            weights, aheads = (stack.mT if group["transposed"] else stack for stack in stacks)
            for number, weight in enumerate(weights):
                update = max(1, len(weight) / weight.shape[1]) ** 0.5 * by_svd(aheads[number])
                if beta := group["beta2"]:
                    group[number] = beta * group.get(number, 0) + (1 - beta) * update.square().mean(1)
                    even = update / group[number].sqrt()[:, None]
                    update = even * update.norm() / even.norm()
                weight -= group["lr"] * update
        super().step()


def experts_recipe(run, text, arch="mixtral", config=None, **keys):
    model = {"arch": arch, "config": EXPERTS | (config or {})}
    optim = {"name": "muon", "muon": {"lr": 0.01}}
    return tiny_recipe(run, text, model=model, optim=optim, train__steps=2, **keys)


@pytest.mark.parametrize(
    ("arch", "config", "transposed", "experts", "beta2"),
    [
        ("mixtral", {}, False, "auto", None),
        ("mixtral", {}, False, False, 0.5),
        ("gpt_oss", {"head_dim": 8}, True, "auto", 0.5),
        ("llama4_text", {"head_dim": 8, "intermediate_size_mlp": 37}, True, True, None),
    ],
)
def test_each_expert_takes_the_step_of_a_matrix_by_itself(
    tmp_path, text, arch, config, transposed, experts, beta2
):
    keys = {"optim__muon__experts": experts, "optim__muon__normuon_beta2": beta2}
    recipe = experts_recipe(tmp_path / "run", text, arch, config, **keys)
    train(recipe)
    model = initial_model(recipe, tmp_path)

    def settings_of(name):
        layer, _, kind = name.rpartition(".")
        if kind in ("gate_up_proj", "down_proj") and experts:
            return {"lr": 0.01, "transposed": transposed, "beta2": beta2}
        is_linear = ".layers." in name and isinstance(model.get_submodule(layer), torch.nn.Linear)
        return {"lr": 0.01, "transposed": False, "beta2": beta2} if is_linear and kind == "weight" else {}

    plain_steps(
        model, recipe, optimizer=partial(PlainMuon, betas=(0.9, 0.95), eps=1e-6), settings_of=settings_of
    )
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=5e-5)


def test_a_run_from_before_muon_reached_experts_goes_on_with_adamw_for_them(tmp_path, text, capsys):
    recipe, old = experts_recipe(tmp_path / "run", text), {"optim.muon.experts": False}
    train(recipe, old | {"run_dir": tmp_path / "unbroken"})
    train(recipe, old | {"train.stop_at_step": 1})
    [path] = tmp_path.glob("run/checkpoints/*1/index.json")
    index = json.loads(path.read_text())
    del index["state"]["recipe"]["optim"]["muon"]["experts"]
    path.write_text(json.dumps(index | {"xxh3": index_checksum(index)}))

    with pytest.raises(InputError, match=r"optim\.muon\.experts: the checkpoint holds AdamW's state"):
        train(recipe, {"optim.muon.experts": True})
    train(recipe)
    assert "began with AdamW for its experts" in capsys.readouterr().err
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 0)
