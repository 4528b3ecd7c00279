import math

import pytest
import torch
from torch.nn import functional

from samestep.model.attention import block_mask, packing_mask, use_unmasked_attention
from samestep.model.building import ModelBuilder
from samestep.model.inputs import Inputs
from samestep.model.language_model import StepLoss
from samestep.parallel.launch import read_launch
from samestep.training.job import open_job
from tests.model.stock import stock_model
from tests.tiny import tiny_recipe


def job_of(text, arch="gpt2", **keys):
    recipe = tiny_recipe("unused", text, arch, train__device="cpu", **keys)
    return open_job(recipe, read_launch(recipe))


def built(job):
    builder = ModelBuilder(job.spec, job.memory_model().compute, resuming=False)
    builder.materialize(builder.model.parameters())
    return builder


@pytest.mark.parametrize("arch", ["gpt2", "llama", "gpt_neox"])
def test_compiled_text_rows_reach_sdpa_causal_and_with_no_mask(text, arch):
    calls = []

    def backend(graph, _):
        calls.extend(
            node for node in graph.graph.nodes if node.target is functional.scaled_dot_product_attention
        )
        return graph

    builder = built(job_of(text, arch))
    ids = torch.arange(32).view(2, 16)
    builder.language_model(Inputs.of(ids, ids), StepLoss())
    torch.compiler.reset()
    builder.model.base_model.compile(backend=backend)
    builder.language_model(Inputs.of(ids, ids), StepLoss())

    assert len(calls) == 3
    assert all(call.kwargs["attn_mask"] is None and call.kwargs["is_causal"] is True for call in calls)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("arch", ["gpt2", "llama", "gpt_neox"])
def test_flex_attention_isolates_examples_as_the_dense_mask_does(text, arch):
    model = built(job_of(text, arch, model__config__initializer_range=0.3)).model
    ids = torch.arange(24).view(2, 12)
    positions = torch.tensor([[*range(5), *range(7)], [*range(2), *range(9), 0]])
    with torch.no_grad():
        flex, dense = (
            model(ids, position_ids=positions, attention_mask=mask, use_cache=False).logits
            for mask in (block_mask(positions), packing_mask(model, positions))
        )
    torch.testing.assert_close(flex, dense, rtol=1e-4, atol=1e-4)


def test_a_model_that_builds_on_the_causal_mask_keeps_it():
    model, ids = stock_model("doge"), torch.arange(12)[None]
    expected = model(ids).logits
    use_unmasked_attention(model)
    torch.testing.assert_close(model(ids).logits, expected)


def test_gpt2_starts_as_its_paper_says_with_no_dropout_and_no_padding(text):
    job = job_of(text, model__config={"n_layer": 8, "n_embd": 128, "n_head": 2})
    model = built(job).model
    block = model.transformer.h[5]

    assert block.attn.c_attn.weight.std().item() == pytest.approx(0.02, rel=0.03)
    for projection in (block.attn.c_proj, block.mlp.c_proj):
        assert projection.weight.std().item() == pytest.approx(0.02 / math.sqrt(16), rel=0.03)
    assert (block.ln_1.weight == 1).all()
    assert not block.mlp.c_fc.bias.any()
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.shape == (257, 128)
    assert {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)} == {0}


def test_a_weight_depends_on_the_seed_and_its_name_alone(text):
    name, before = "model.layers.1.mlp.up_proj.weight", torch.get_rng_state()
    alone = job_of(text, "llama").spec.initial(name)
    among_more = built(job_of(text, "llama", model__config__num_hidden_layers=5)).model

    assert torch.equal(among_more.get_parameter(name), alone)
    assert not torch.equal(among_more.get_parameter(name.replace("1", "2")), alone)
    assert not torch.equal(job_of(text, "llama", seed=1).spec.initial(name), alone)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_init_keys_reach_their_tensors(text):
    init = {"embedding_std": 0.2, "matrix_std": 0.05, "zero_output_projections": True}
    model = built(job_of(text, "llama", model__init=init)).model
    layer = model.model.layers[0]

    assert model.model.embed_tokens.weight.std().item() == pytest.approx(0.2, rel=0.1)
    assert layer.mlp.gate_proj.weight.std().item() == pytest.approx(0.05, rel=0.1)
    assert not layer.mlp.down_proj.weight.any()
    assert not layer.self_attn.o_proj.weight.any()
