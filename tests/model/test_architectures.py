"""One architecture of each kind, beside the stock model in a plain loop."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from samestep import InputError, export, inspect, plan, train
from samestep.data.corpus import open_corpus
from samestep.model.behaviour import Behaviour
from samestep.model.spec import ModelSpec
from tests.launching import ROOT, Launched
from tests.model.stock import saved_model
from tests.plain import examples_of, initial_model, plain_steps
from tests.tiny import assert_same_run, curve, tiny_recipe, weights_of

TWO = {"num_hidden_layers": 2, "initializer_range": 0.2}
EXPERTS = TWO | {"router_aux_loss_coef": 0.0}
BART = {
    "d_model": 32,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 32,
    "dropout": 0.0,
}
RANKS = ["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"]
SPARSE = (
    TWO
    | dict.fromkeys(RANKS, 8)
    | {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 12, "num_key_value_heads": 4}
)
# The keys of each, and whether it keeps packed examples apart.
KINDS = {
    "mistral": (TWO | {"sliding_window": 20}, True),
    "mixtral": (EXPERTS | {"output_router_logits": True}, True),
    "gemma2": (TWO | {"sliding_window": 20, "head_dim": 8}, True),  # caps its logits
    "mamba": (TWO | {"state_size": 4}, False),
    "lfm2": (TWO | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, False),
    "rwkv": ({"num_hidden_layers": 2, "rescale_every": 1}, False),
    "deepseek_v32": (SPARSE, False),  # its top-k has ties, which padding would break another way
    "bloom": (TWO, False),  # ALiBi
    "bart": (BART | {"init_std": 0.2}, False),  # takes no positions, and its cross-attention is never called
}
BAMBA = TWO | {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16}
ZAMBA = {"layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4, "mamba_d_state": 4}


def tuning(folder, data, arch, keys, **overrides):
    """A recipe for a stock model that is saved here."""
    saved_model(folder / "base", arch, **keys)
    settings = {"model__pretrained": str(folder / "base"), "train__steps": 2, "eval__tokens": 0}
    rows = {"train__batch_tokens": 3 * (96 if data.suffix == ".jsonl" else 16)}
    return tiny_recipe(folder / "run", data, **settings | rows | overrides)


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def held_out(recipe, count):
    [source] = open_corpus(recipe).val
    rows = source.read(np.arange(min(count, len(source))))
    columns = {key: getattr(rows, key).tolist() for key in ("input_ids", "targets", "position_ids")}
    return [SimpleNamespace(**{key: columns[key][row] for key in columns}) for row in range(len(rows))]


def first_rows(recipe):
    return list(inspect(recipe, rows=recipe.rows_per_step))


@pytest.mark.parametrize("arch", KINDS)
def test_packed_chat_takes_the_stock_steps_on_each_example_alone(tmp_path, replies, arch):
    keys, isolates = KINDS[arch]
    recipe = tuning(tmp_path, replies, arch, keys, eval__tokens=96)
    train(recipe)
    model = loaded(tmp_path / "base").train()
    expected = plain_steps(model, recipe)

    for key in ("loss", "grad_norm"):
        assert curve(tmp_path / "run", key) == pytest.approx(expected[key], rel=1e-4)
    found = loaded(tmp_path / "run/model").state_dict()
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=1e-4)
    assert ("each runs by itself" in str(plan(recipe))) != isolates


def test_validation_scores_each_example_alone(tmp_path, replies):
    recipe = tuning(tmp_path, replies, "bloom", TWO, train__steps=1, eval__tokens=960)
    train(recipe)
    model = loaded(tmp_path / "base")
    examples = [example for row in held_out(recipe, 10) for example in examples_of(row)]
    logits = torch.cat([model(inputs[None]).logits[0] for inputs, _ in examples])
    expected = functional.cross_entropy(logits, torch.cat([targets for _, targets in examples]))
    assert curve(tmp_path / "run", "val_loss")[0] == pytest.approx(expected.item(), rel=1e-5)


def assert_cross_attention_untouched(folder):
    before, after = load_file(folder / "base/model.safetensors"), weights_of(folder / "run")
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if "encoder_attn" in name}


def test_tensors_with_no_gradient_come_out_untouched(tmp_path, text):
    train(tuning(tmp_path, text, "bart", BART))
    assert_cross_attention_untouched(tmp_path)


def test_a_run_that_trained_them_resumes_without_those_changes(tmp_path, text, monkeypatch, capfd):
    recipe = tuning(tmp_path, text, "bart", BART)
    with monkeypatch.context() as patched:
        patched.setattr(ModelSpec, "behaviour", Behaviour(streamlined=True))  # as the first release
        train(recipe, {"train.stop_at_step": 1})
    loaded(export(tmp_path / "run", tmp_path / "stopped"))

    train(recipe)
    assert "should not have trained" in capfd.readouterr().err
    assert_cross_attention_untouched(tmp_path)


def test_choosing_only_tensors_with_no_gradient_is_refused(tmp_path, text):
    recipe = tuning(tmp_path, text, "bart", BART, tuning={"method": "bias", "pattern": "encoder_attn"})
    with pytest.raises(InputError, match="gives no gradient"):
        train(recipe)


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("mixtral", TWO | {"router_aux_loss_coef": 0.5}),
        ("jetmoe", TWO | {"aux_loss_coef": 0.5, "kv_channels": 8}),
        ("bamba", BAMBA | {"z_loss_coefficient": 0.5}),
    ],
)
def test_a_step_trains_what_the_stock_model_adds_to_its_loss(tmp_path, text, arch, keys):
    recipe = tuning(tmp_path, text, arch, keys, train__steps=1, train__micro_batch_size=3)
    train(recipe)

    model, rows = loaded(tmp_path / "base").train(), first_rows(recipe)
    ids, targets = (torch.tensor([getattr(row, key) for row in rows]) for key in ("input_ids", "targets"))
    routing = {} if arch == "bamba" else {"output_router_logits": True}
    expected = model(ids, labels=targets, shift_labels=targets, use_cache=False, **routing).loss
    expected.backward()

    [loss], [aux], [norm] = (curve(tmp_path / "run", key) for key in ("loss", "aux_loss", "grad_norm"))
    assert loss + 0.5 * aux == pytest.approx(expected.item(), rel=1e-5)
    assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-4)


def test_the_routers_loss_on_packed_rows_counts_no_padding(tmp_path, replies):
    keys = TWO | {"router_aux_loss_coef": 0.5}
    recipe = tuning(tmp_path, replies, "mixtral", keys, train__steps=1, train__micro_batch_size=3)
    train(recipe)

    examples = [example for row in first_rows(recipe) for example in examples_of(row)]
    needed = [ids for ids, targets in examples if (targets >= 0).any()]
    padded = torch.nn.utils.rnn.pad_sequence(needed, batch_first=True, padding_value=-1)
    model = loaded(tmp_path / "base")
    expected = model(padded.clamp(min=0), attention_mask=padded >= 0, output_router_logits=True).aux_loss
    assert curve(tmp_path / "run", "aux_loss") == pytest.approx([expected.item()], rel=1e-5)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(("arch", "keys"), [("falcon", TWO), ("mamba", KINDS["mamba"][0]), ("zamba", ZAMBA)])
def test_lora_exports_the_model_that_trained(tmp_path, text, arch, keys):
    recipe = tuning(tmp_path, text, arch, keys, tuning={"method": "lora"}, eval__tokens=16, optim__lr=0.03)
    train(recipe)
    first, *_, last = curve(tmp_path / "run", "val_loss")
    assert abs(last - first) > 2e-3

    [row] = held_out(recipe, 1)
    adapted = PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "run/model/adapter")
    for model in (loaded(tmp_path / "run/model"), adapted):
        logits = model(input_ids=torch.tensor([row.input_ids]), use_cache=False).logits[0]
        assert functional.cross_entropy(logits, torch.tensor(row.targets)).item() == pytest.approx(
            last, rel=1e-5
        )


def test_from_scratch_the_rules_for_a_layers_parents_apply(tmp_path, text):
    keys = {"model__config__pad_token_id": 0, "model__config__hidden_size": 96}
    found = initial_model(tiny_recipe(tmp_path / "run", text, "modernbert-decoder", **keys), tmp_path)
    stock = AutoModelForCausalLM.from_config(found.config).state_dict()
    for name, tensor in found.state_dict().items():
        assert float(tensor.std()) == pytest.approx(float(stock[name].std()), rel=0.1), name


def test_from_scratch_a_parameter_with_no_rule_is_as_its_constructor_made_it(tmp_path, text):
    model = initial_model(
        tiny_recipe("unused", text, "apertus", model__config__num_key_value_heads=1), tmp_path
    )
    found, expected = (one.model.layers[1].mlp.act_fn.alpha_p for one in (model, type(model)(model.config)))
    assert found.item() == expected.item()


@pytest.mark.parametrize("arch", ["opt", "mixtral"])
def test_zero_output_projections_start_each_block_as_the_identity(tmp_path, text, arch):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    sizes |= {"ffn_dim": 32} if arch == "opt" else {"intermediate_size": 32, "num_key_value_heads": 2}
    recipe = tiny_recipe(
        "unused", text, model={"arch": arch, "config": sizes, "init": {"zero_output_projections": True}}
    )
    states = initial_model(recipe, tmp_path)(torch.arange(8)[None], output_hidden_states=True).hidden_states
    assert torch.equal(states[0], states[2])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed runs on Linux")
@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("8gpu", []),
        ("8gpu_fsdp", []),
        ("8gpu_zero2", []),
        ("8gpu_zero3", ["--deepspeed_config_file", ROOT / "tests/parallel/shard_everything.json"]),
    ],
    ids=["ddp", "fsdp", "zero2", "zero3"],
)
def test_two_processes_take_the_same_steps(tmp_path, replies, config, flags):
    with Launched(config, tmp_path, ["--num_processes", 2, *flags], timeout=300) as launched:
        for arch in ("bart", "lfm2"):
            keys = {"train__precision": "fp32", "train__micro_batch_size": 1, "eval__tokens": 96}
            recipe = tuning(tmp_path / arch, replies, arch, KINDS[arch][0], **keys)
            launched.train(recipe)
            assert_same_run(
                tmp_path / arch / "run", train(recipe, {"run_dir": tmp_path / arch / "one"}).run_dir
            )
        assert_cross_attention_untouched(tmp_path / "bart")

        if config == "8gpu":  # each process drops other layers
            keys = TWO | {"ffn_dim": 32, "layerdrop": 0.5}
            launched.train(tuning(tmp_path, replies, "opt", keys, train__steps=6, optim__weight_decay=0))
            before, after = load_file(tmp_path / "base/model.safetensors"), weights_of(tmp_path / "run")
            assert not any(torch.equal(before[name], after[name]) for name in before if "fc1" in name)
