import random

import pytest
import torch
from torch import nn
from transformers import AutoConfig

from samestep import load_recipe
from samestep.model import behaviour
from samestep.model.behaviour import observe
from samestep.model.inputs import Inputs
from samestep.model.meta import build_meta
from samestep.model.stand_in import standing_in, with_short_windows
from samestep.model.unpacking import CALLS, unpack

# Wide enough that the stand-in's matrices have no memory.
WIDE = {"hidden_size": 512, "intermediate_size": 640, "num_hidden_layers": 2, "vocab_size": 1000}


@pytest.fixture
def chat(replies):
    return load_recipe({"run_dir": "unused", "data": {"kind": "chat", "train": str(replies), "seq_len": 64}})


def meta_model_of(arch, **keys):
    return build_meta(with_short_windows(AutoConfig.for_model(arch, **WIDE | keys)))


@pytest.mark.parametrize(
    ("arch", "keys", "isolates"),
    [
        ("llama", {}, True),
        ("gpt2", {"n_head": 8}, True),
        ("mistral", {}, True),
        ("mixtral", {}, True),
        ("mamba", {}, False),
        # It scales queries after 8,192 tokens, counted from the start of the row, not of the example.
        (
            "llama4_text",
            {"intermediate_size_mlp": 640, "num_local_experts": 2, "no_rope_layer_interval": 2},
            False,
        ),
    ],
)
def test_which_models_keep_packed_examples_apart(chat, arch, keys, isolates):
    meta_model, before = meta_model_of(arch, **keys), torch.get_rng_state()
    assert observe(meta_model, chat) == behaviour.Behaviour(streamlined=True, isolates=isolates)
    assert torch.equal(torch.get_rng_state(), before)

    held = sum(parameter.untyped_storage().nbytes() for parameter in meta_model.parameters())
    assert held < sum(parameter.nbytes for parameter in meta_model.parameters()) / 5


def test_attention_that_would_lose_a_long_window_is_not_used(chat, monkeypatch):
    monkeypatch.setattr("samestep.model.attention.takes_masks", lambda _: True)
    assert not observe(meta_model_of("mistral", sliding_window=4096), chat).streamlined


class TakingTurns(nn.Module):
    def __init__(self):
        super().__init__()
        self.paths = nn.ModuleList(nn.Linear(512, 512) for _ in range(3))
        self.late, self.spare = nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False)

    def forward(self, states):
        states = self.paths[int(states.sum() > 0)](states)
        return self.late(states) if states.shape[1] > 60 else states


def test_only_what_no_batch_reaches_is_idle(chat):
    meta_model = meta_model_of("llama")
    meta_model.model.layers[1].mlp = TakingTurns()
    assert observe(meta_model, chat).idle == {"model.layers.1.mlp.spare.weight"}


def test_layers_with_a_backward_pass_of_their_own_are_not_idle(chat):
    meta_model = meta_model_of(
        "reformer", is_decoder=True, attn_layers=["local"], axial_pos_embds=False, local_attn_chunk_length=16
    )
    found = observe(meta_model, chat)
    assert not found.failure
    assert not [name for name in found.idle if ".layers." in name]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("pads", [True, False])
def test_unpacking_keeps_every_target_with_its_own_tokens(seed, pads):
    draw, rows, length = random.Random(seed), 3, 40
    positions = [0]
    for place in range(1, rows * length):
        positions.append(0 if place % length == 0 or draw.random() < seed / 60 else positions[-1] + 1)
    ids = torch.arange(rows * length).view(rows, length)
    targets = ids.where(torch.tensor([draw.random() < seed % 3 / 2 for _ in positions]).view_as(ids), -100)

    parts, whole = unpack(Inputs.of(ids, targets, torch.tensor(positions).view_as(ids)), pads=pads)
    assert len(parts) == CALLS or not pads
    assert torch.equal(whole.spread(torch.cat([part.targets for part in parts])), targets.clamp(min=0))
    for part in parts:
        places = range(part.input_ids.numel()) if part.chosen is None else part.chosen.tolist()
        for place, target in zip(places, part.targets.tolist(), strict=True):
            row, column = divmod(place, part.input_ids.shape[1])
            assert part.input_ids[row, : column + 1].tolist() == [
                *range(target - positions[target], target + 1)
            ]


def test_one_long_example_does_not_pad_the_short_ones():
    positions = torch.cat([torch.arange(size) for size in [1024, *[8] * 96, *[64] * 4]])[None]
    parts, _ = unpack(Inputs.of(positions, positions, positions))
    assert sum(part.input_ids.numel() for part in parts) == positions.numel()


@pytest.mark.parametrize(("first_context", "isolates"), [(32, False), (64, True)])
def test_a_rotation_that_follows_the_longest_example_does_not_isolate(chat, first_context, isolates):
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    keys = {"original_max_position_embeddings": first_context, "pad_token_id": 0}
    config = AutoConfig.for_model("phi3", rope_parameters=rotary, **WIDE | keys)
    found = observe(build_meta(with_short_windows(config, chat.data.seq_len)), chat)
    assert found == behaviour.Behaviour(streamlined=True, isolates=isolates, minds_padding=not isolates)


def test_a_model_that_could_not_be_tried_is_not_padded(chat):
    meta_model = meta_model_of("llama")
    meta_model.model.norm = nn.Linear(3, 3)
    found = observe(meta_model, chat)
    assert found.failure
    assert found.minds_padding


def test_the_stand_in_multiplies_expanded_keys_truly():
    keys, queries = torch.randn(1, 8, 5).expand(4, 8, 5), torch.randn(4, 5, 8)
    expected = queries @ keys
    with standing_in(meta_model_of("llama")):
        torch.testing.assert_close(queries @ keys, expected)


def test_a_routers_loss_is_not_told_that_padding_is_text():
    positions = torch.cat([torch.arange(size) for size in (3, 5, 6, 7, 11)])[None]
    parts, _ = unpack(Inputs.of(positions, positions, positions))
    assert sum(int(part.unpadded().sum()) for part in parts) == positions.numel()
