"""Each expert's tokens, beside counts taken from the stock model's own calls of `topk`."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from samestep import InputError
from samestep.data.rows import IGNORE
from samestep.model.inputs import Inputs
from samestep.model.language_model import LanguageModel, StepLoss
from samestep.model.routing import Routing
from samestep.parallel.world import World
from samestep.training.experts import balance, load_metrics, step_loads
from tests.model.stock import DEEPSEEK, ChosenExperts, stock_model

CPU = torch.device("cpu")
TWO = {"num_hidden_layers": 2, "initializer_range": 0.2}
# The keys of each, its layers, and the end of its bias's name.
KINDS = {
    "mixtral": (TWO, ["0", "1"], None),
    "gpt_oss": (TWO | {"head_dim": 8}, ["0", "1"], None),  # its router's bias trains
    "llama4_text": (TWO | {"intermediate_size_mlp": 32, "head_dim": 8}, ["0", "1"], None),
    "jetmoe": (TWO | {"num_hidden_layers": 1, "kv_channels": 8}, ["0/mlp", "0/self_attention.experts"], None),
    "deepseek_v3": (DEEPSEEK, ["1", "2"], "gate.e_score_correction_bias"),
    "ernie4_5_moe": (TWO | {"moe_num_experts": 12, "moe_k": 2}, ["1"], "statics.e_score_correction_bias"),
    "afmoe": (TWO | {"num_dense_layers": 1, "head_dim": 8}, ["1"], "mlp.expert_bias"),
}


def watched(model, **settings):
    routing = Routing(model, model.state_dict().get, CPU)
    return routing, LanguageModel(model, torch.float32, routing=routing, **settings)


@pytest.mark.parametrize("arch", KINDS)
def test_counts_the_choices_of_the_stock_model(arch):
    keys, labels, bias = KINDS[arch]
    ids = torch.randint(200, (3, 10), generator=torch.Generator().manual_seed(0))
    model = stock_model(arch, **keys)
    with ChosenExperts(12) as chosen:
        model(ids[:2])

    routing, language_model = watched(model)
    targets = torch.cat([ids[:2], torch.full((1, 10), IGNORE)])
    language_model(Inputs.of(ids, targets), StepLoss())
    language_model(Inputs.of(ids, ids), "token_losses")

    assert [layer.label for layer in routing.layers] == labels
    in_order = chosen.counts[::-1] if arch == "jetmoe" else chosen.counts  # it declares its MLP first
    assert routing.counts().tolist() == [counts.tolist() for counts in in_order]
    assert [name.endswith(bias) for name in routing.biases] == [True] * (len(labels) if bias else 0)
    assert not routing.biases.keys() & dict(model.named_parameters()).keys()


class Gate(nn.Module):
    """As in models that bring their own code. With `hides`, it returns no choices."""

    def __init__(self, hides):
        super().__init__()
        self.top_k, self.hides, self.scores = 2, hides, nn.Linear(32, 12)
        self.expert_bias = nn.Buffer(torch.zeros(12))

    def forward(self, states):
        best = (self.scores(states) + self.expert_bias).topk(self.top_k)
        return best.values if self.hides else (best.indices, best.values)


def with_own_gate(hides):
    model = stock_model("llama", **TWO)
    mlp = model.model.layers[1].mlp
    mlp.gate = Gate(hides)

    def route(_, args):
        mlp.gate(*args)

    mlp.register_forward_pre_hook(route)
    return inject_adapter_in_model(LoraConfig(target_modules=["scores"]), model)


def test_a_router_of_the_models_own_is_read_even_under_an_adapter():
    (routing, language_model), ids = watched(with_own_gate(hides=False)), torch.arange(20).view(2, 10)
    with ChosenExperts(12) as chosen:
        language_model(Inputs.of(ids, ids), StepLoss())
    assert routing.counts().tolist() == [chosen.counts[0].tolist()]


def test_a_router_that_hides_its_choices_has_no_metrics_and_cannot_be_balanced():
    (routing, language_model), ids = watched(with_own_gate(hides=True)), torch.arange(20).view(2, 10)
    language_model(Inputs.of(ids, ids), StepLoss())
    loads = step_loads(routing, World(CPU))
    assert load_metrics(loads) == {}
    balance(routing, loads, 0.0)
    with pytest.raises(InputError, match=r"routing_bias_rate: the choices that .*expert_bias steers"):
        balance(routing, loads, 0.001)


@pytest.mark.parametrize("unpacks", [False, True])
def test_a_micro_batch_that_only_fills_a_gap_counts_nothing(unpacks):
    routing, language_model = watched(stock_model("mixtral", **TWO), unpacks=unpacks)
    ids, positions = torch.zeros(2, 16, dtype=torch.int64), torch.arange(16).repeat(2, 1)
    language_model(Inputs.of(ids, ids + IGNORE, positions), StepLoss())
    assert not routing.counts().any()


@pytest.mark.parametrize(("arch", "keys"), [("llama", TWO), ("zaya", TWO | {"num_experts_per_tok": 1})])
def test_a_dense_model_and_one_whose_tokens_may_skip_the_experts_are_left_alone(arch, keys):
    assert not watched(stock_model(arch, **keys))[0].layers
