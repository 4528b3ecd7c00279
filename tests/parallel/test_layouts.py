"""Every layout takes one process's step, and resumes every other's run."""

import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from samestep import train
from tests.launching import ROOT, train_all
from tests.tiny import assert_same_run, curve, record_of, tiny_recipe, write_chat, write_text

pytestmark = [
    pytest.mark.xdist_group("layouts"),
    pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed runs on Linux"),
]

HERE = ROOT / "tests/parallel"
TWO = ["--num_processes", 2]
ON_CPU = {"train__device": "cpu", "train__precision": "fp32"}
# The launcher's config and flags, the layout that must be in effect, and keys for the recipe. The GPU
# configs run here with their process count and device overridden. ZeRO-3 would keep tensors this small
# whole, but for its JSON file.
LAYOUTS = {
    "ddp": ("8gpu", TWO, "ddp", {}),
    "zero1": ("8gpu_zero1", TWO, "zero1", {}),
    "zero2": ("8gpu_zero2", TWO, "zero2", {"optim__implementation": "deepspeed"}),
    "zero3": ("8gpu_zero3", [*TWO, "--deepspeed_config_file", HERE / "shard_everything.json"], "zero3", {}),
    "zero2-offload": ("cpu_zero2", ["--offload_optimizer_device", "cpu"], "zero2", {}),
    "zero3-offload": ("cpu_zero1", ["--deepspeed_config_file", HERE / "offload.json"], "zero3", {}),
    "fsdp": ("8gpu_fsdp", ["--num_processes", 3], "fsdp", {}),
    "pipeline": ("cpu_ddp", [], "pipeline", {"parallel__pipeline_stages": 2}),
    "pipeline-copies": (
        "cpu_ddp",
        ["--num_processes", 4],
        "pipeline",
        {
            "parallel__pipeline_stages": 2,
            "parallel__pipeline_schedule": "gpipe",
            "parallel__pipeline_chunks": 3,
        },
    ),
}
MUON = {"optim__name": "muon", "optim__muon__lr": 0.01, "optim__muon__weight_decay": 0.1}
EXACT = ["gpt2", "llama-chat", "neox-bias", "lora", "muon"]


class Scenes:
    """The same recipes, for any folder and layout."""

    def __init__(self, root):
        self.root = root
        self.text, self.chat = write_text(root / "text.txt"), write_chat(root / "chat.jsonl")
        self.refrain = root / "refrain.npy"
        np.save(self.refrain, np.tile(np.arange(16, dtype=np.uint16), 200))  # every row is the same
        self.hellaswag = root / "hellaswag.jsonl"
        item = {"ctx": "a dog", "ctx_a": "a", "ctx_b": "dog", "activity_label": "x", "endings": list("abcd")}
        self.hellaswag.write_text("".join(json.dumps(item | {"label": n}) + "\n" for n in range(3)))
        for arch in ("gpt_neox", "gpt2"):
            train(tiny_recipe(root / arch, self.text, arch, model__config__initializer_range=0.2))

    def recipes(self, name, **keys):
        def recipe(scene, data, arch="gpt2", **own):
            if own.get("optim__name") == "muon":
                own["optim__implementation"] = "torch"
            return tiny_recipe(self.root / name / scene, data, arch, **ON_CPU | keys | own)

        def same_rows(rows):
            sizes = {"precision": "bf16", "steps": 1, "batch_tokens": 16 * rows, "micro_batch_size": 1}
            return recipe(f"rows-{rows}", self.refrain, train=sizes, eval__tokens=0, model__config__n_layer=2)

        neox, gpt2 = (self.root / arch / "model" for arch in ("gpt_neox", "gpt2"))
        looks = {
            "eval__hellaswag": self.hellaswag,
            "samples": {"prompts": "the", "greedy": True, "max_new_tokens": 3},
        }
        recompute = {"train__activation_checkpointing": True}
        scenes = {
            "gpt2": recipe("gpt2", self.text, checkpoint={"every": 2, "background": True}, **looks),
            "llama-chat": recipe("llama-chat", self.chat, "llama", model__config__initializer_range=0.3),
            "neox-bias": recipe(
                "neox-bias", self.chat, model__pretrained=neox, tuning__method="bias", **recompute
            ),
            "lora": recipe(
                "lora", self.chat, model__pretrained=gpt2, tuning={"method": "lora", "rank": 3}, **recompute
            ),
            "muon": recipe("muon", self.text, **MUON),
            "bf16": recipe("bf16", self.text, "llama", train={"precision": "bf16", "steps": 2}),
            **{f"rows-{rows}": same_rows(rows) for rows in (12, 96)},
            "bf16-start": recipe("bf16-start", self.text, train={"precision": "bf16", "stop_at_step": 0}),
            "nan": recipe("nan", self.text, optim={"lr": 1e20, "weight_decay": 0}, train__stop_at_step=3),
        }
        return {scene: found for scene, found in scenes.items() if scene != "muon" or "offload" not in name}

    def relay(self, name, stop, **keys):
        """One run under AdamW and one under Muon, each of which passes through all the layouts."""
        settings = ON_CPU | keys | {"train__steps": len(LAYOUTS) + 2, "train__stop_at_step": stop}
        return [
            tiny_recipe(self.root / name / "adamw", self.text, **settings),
            tiny_recipe(
                self.root / name / "muon", self.text, **settings | MUON | {"optim__implementation": "torch"}
            ),
        ]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    scenes = Scenes(tmp_path_factory.mktemp("layouts"))
    for recipe in [
        *scenes.recipes("single").values(),
        *scenes.relay("unbroken", None),
        *scenes.relay("relay", 1),
    ]:
        train(recipe)
    return scenes


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request, scenes):
    name = request.param
    config, flags, _, keys = LAYOUTS[name]
    relay = scenes.relay("relay", list(LAYOUTS).index(name) + 2, **keys)[: 1 if "offload" in name else 2]
    train_all(config, [*scenes.recipes(name, **keys).values(), *relay], scenes.root, flags)
    return name


@pytest.mark.parametrize("scene", EXACT)
def test_takes_the_step_of_one_process(scenes, layout, scene):
    if scene == "muon" and "offload" in layout:
        pytest.skip("refused")
    found, expected = scenes.root / layout / scene, scenes.root / "single" / scene
    assert record_of(found)["layout"] == LAYOUTS[layout][2]
    assert min(curve(expected, "grad_norm")) > 0.05  # so clipping is active
    assert_same_run(found, expected)


def test_scores_and_samples_as_one_process_does(scenes, layout):
    found, expected = (scenes.root / name / "gpt2" for name in (layout, "single"))
    assert curve(found, "hellaswag/acc_norm") == curve(expected, "hellaswag/acc_norm") != []
    assert (found / "samples.jsonl").read_text() == (expected / "samples.jsonl").read_text() != ""


def test_gradient_norms_agree_in_bf16(scenes, layout):
    found, expected = (curve(scenes.root / name / "bf16", "grad_norm") for name in (layout, "single"))
    assert found == pytest.approx(expected, rel=0.01)


def test_half_precision_gradients_add_up_in_fp32(scenes, layout):
    """The mean gradient of equal rows is the same for 12 and for 96. Summed in bf16, it would drift."""
    few, many = (
        stored(scenes.root / layout / f"rows-{rows}/checkpoints/step-00000001", "exp_avg")
        for rows in (12, 96)
    )
    few, many = (torch.cat([tensor.flatten() for tensor in found.values()]) for found in (few, many))
    assert (many - few).norm() < 1e-5 * few.norm()


def stored(folder, key="weight"):
    index, weights = json.loads((folder / "index.json").read_text()), {}
    for name, entry in index["tensors"].items():
        pieces = [load_file(folder / piece["file"])[f"{key}/{name}"].flatten() for piece in entry["slices"]]
        weights[name] = torch.cat(pieces).view(entry["shape"])
    return weights


def test_masters_start_from_the_fp32_weights(scenes, layout):
    found, expected = (
        stored(scenes.root / name / "bf16-start/checkpoints/step-00000000") for name in (layout, "single")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_step_that_is_not_finite_is_skipped(scenes, layout):
    run = scenes.root / layout / "nan"
    assert curve(run, "skipped") == [True, True]
    index = json.loads((run / "checkpoints/step-00000003/index.json").read_text())
    assert index["state"]["progress"]["updates"] == 1


def test_a_run_handed_through_every_layout_equals_an_unbroken_one(scenes):
    assert record_of(scenes.root / "relay/adamw")["layout"] == "pipeline", "run the whole file"
    for recipe in scenes.relay("relay", None):
        train(recipe)
    for name in ("adamw", "muon"):
        assert_same_run(scenes.root / "relay" / name, scenes.root / "unbroken" / name)


def test_cpu_and_gpu_configs_differ_only_in_device_count_and_precision():
    import yaml

    def rest(name):
        config = yaml.safe_load((ROOT / "accelerate_configs" / f"{name}.yaml").read_text())
        return {key: config[key] for key in config.keys() - {"num_processes", "mixed_precision", "use_cpu"}}

    for kind in ("zero1", "zero2", "zero3", "fsdp"):
        assert rest(f"cpu_{kind}") == rest(f"8gpu_{kind}")
    assert rest("cpu_ddp") == rest("8gpu")
