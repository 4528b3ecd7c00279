"""The runs by which layouts are compared with one process. Each is trained once, when it is asked for."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from samestep import train
from tests.model.stock import DEEPSEEK
from tests.own_code import CODE
from tests.tiny import (
    CONFIGS,
    EXPERTS,
    record_of,
    save_base,
    tiny_recipe,
    write_chat,
    write_pairs,
    write_text,
)

ON_CPU = {"train__device": "cpu", "train__precision": "fp32"}
MUON = {
    "optim__name": "muon",
    "optim__implementation": "torch",
    "optim__muon__lr": 0.01,
    "optim__muon__weight_decay": 0.1,
}
NORMUON = MUON | {"optim__muon__normuon_beta2": 0.9}
CAPPED = CONFIGS["llama"] | {
    "num_hidden_layers": 1,
    "head_dim": 8,
    "initializer_range": 0.2,
    "final_logit_softcapping": 0.5,
}
LFM2 = CONFIGS["llama"] | {"full_attn_idxs": [2], "block_auto_adjust_ff_dim": False, "initializer_range": 0.2}
RECOMPUTE = {"train__activation_checkpointing": True}


@dataclass(frozen=True)
class Venue:
    """A layout to train on."""

    name: str
    in_effect: str  # what run.json must say
    keys: dict  # for the recipe
    start: Callable

    @property
    def offloads(self):
        return "offload" in self.name

    def train(self, run, data, code=None, **keys):
        self.start(tiny_recipe(run, data, **ON_CPU | self.keys | keys), **code or {})
        assert record_of(run)["layout"] == self.in_effect
        return run


SINGLE = Venue("single", "single", {}, train)


class Scenes:
    def __init__(self, root):
        self.root, self.trained = root, set()
        self.text, chat = write_text(root / "text.txt"), write_chat(root / "chat.jsonl")
        refrain = root / "refrain.npy"
        np.save(refrain, np.tile(np.arange(16, dtype=np.uint16), 200))  # every row is the same
        hellaswag = root / "hellaswag.jsonl"
        item = {"ctx": "a dog", "ctx_a": "a", "ctx_b": "dog", "activity_label": "x", "endings": list("abcd")}
        hellaswag.write_text("".join(json.dumps(item | {"label": n}) + "\n" for n in range(3)))
        for arch in ("gpt_neox", "gpt2"):
            train(tiny_recipe(root / arch, self.text, arch, model__config__initializer_range=0.2))

        small = save_base(root / "small", num_hidden_layers=2, tie_word_embeddings=True)

        def same_rows(rows):
            sizes = {"precision": "bf16", "steps": 1, "batch_tokens": 16 * rows, "micro_batch_size": 1}
            return {"data": refrain, "train": sizes, "eval__tokens": 0, "model__config__n_layer": 2}

        def tuned(arch, **tuning):
            return {"data": chat, "model__pretrained": root / arch / "model", "tuning": tuning, **RECOMPUTE}

        # With one row in a micro-batch, every layout accumulates, and all find the same kernels in the cache.
        recomputed = {
            "arch": "llama",
            "train__micro_batch_size": 1,
            "train__batch_tokens": 9 * 16,
            **RECOMPUTE,
        }
        self.keys = {
            "gpt2": {
                "checkpoint": {"every": 2, "background": True},
                "eval__hellaswag": hellaswag,
                "samples": {"prompts": "the", "greedy": True, "max_new_tokens": 3},
            },
            "llama-chat": {"data": chat, "arch": "llama", "model__config__initializer_range": 0.3},
            "neox-bias": tuned("gpt_neox", method="bias"),
            "lora": tuned("gpt2", method="lora", rank=3),
            "muon": MUON,
            "qlora-dpo": {
                "data": write_pairs(root / "pairs.jsonl"),
                "model__pretrained": small,
                "model__add_tokens": ["<|im_start|>", "<|im_end|>"],
                "data__chat__template": "chatml",
                "tuning": {"method": "lora", "rank": 3, "quantize": "nf4"},
                "train__steps": 3,
            },
            "distill-8bit": {
                "data": chat,
                "model__config__n_layer": 2,
                "objective": {"name": "distill", "teacher": small},
                "optim": {"name": "adamw_8bit", "implementation": "torch"},
                "train__steps": 3,
            },
            "lora-experts": {
                "model__pretrained": save_base(root / "mixtral", "mixtral", **EXPERTS),
                "tuning": {"method": "lora", "rank": 3, "experts": True, "quantize": "int8"},
                "train__steps": 2,
            },
            "capped": {"model": {"arch": "gemma2", "config": CAPPED}, "train__steps": 2, "code": CODE},
            "muon-experts": NORMUON | {"model": {"arch": "mixtral", "config": EXPERTS}, "train__steps": 2},
            "lfm2": MUON | {"model": {"arch": "lfm2", "config": LFM2}, "train__steps": 2},
            "experts": {
                "model": {"arch": "deepseek_v3", "config": DEEPSEEK},
                "optim__routing_bias_rate": 0.02,
                "eval__tokens": 0,
                "train__steps": 3,
                **RECOMPUTE,
            },
            "phases": {
                "phases": [
                    {"start": 1, "train": {"batch_tokens": 32}},
                    {"start": 2, "data": {"seq_len": 24}, "train": {"batch_tokens": 11 * 24}},
                ],
                "data__isolate_documents": True,
            },
            "own-lora": tuned("gpt2", method="lora", rank=3) | {"code": CODE},
            "z-loss-bf16": {
                "arch": "llama",
                "train": {"precision": "bf16", "steps": 2},
                "objective__z_loss": 0.1,
            },
            "bf16": {"arch": "llama", "train": {"precision": "bf16", "steps": 2}},
            **{f"rows-{rows}": same_rows(rows) for rows in (12, 96)},
            "bf16-start": {"train": {"precision": "bf16", "stop_at_step": 0}},
            "nan": {"optim": {"lr": 1e20, "weight_decay": 0}, "train__stop_at_step": 3},
            "recomputed": recomputed,
            "compiled": recomputed | {"train__compile": True},
            "fp16": {"arch": "llama", "train": {"precision": "fp16", "steps": 2, "batch_tokens": 25 * 16}},
            # A lone token's gradient overflows at the first scales, and only one process has that token.
            "overflow": {
                "arch": "llama",
                "data__seq_len": 1,
                "train": {"precision": "fp16", "steps": 8, "batch_tokens": 1},
                "checkpoint": {"every": 1, "keep": 0},
            },
        }

    def run(self, scene, venue=SINGLE):
        """The folder of that scene, trained there."""
        run = self.root / venue.name / scene
        if run not in self.trained:
            self.trained.add(self.train(scene, venue, run))
        return run

    def both(self, scene, venue):
        return self.run(scene, venue), self.run(scene)

    def train(self, scene, venue, run, **keys):
        return venue.train(run, **{"data": self.text} | self.keys[scene] | keys)


class Relay:
    """Runs under AdamW, Muon and a user's code: a step on one process, on each layout, and on one again."""

    def __init__(self, scenes, layouts):
        self.scenes, self.waiting = scenes, list(layouts)
        self.steps = len(layouts) + 2

    def hand_to(self, venue):
        assert venue.name == self.waiting[0]
        if len(self.waiting) == self.steps - 2:
            self._train("relay", SINGLE, 1)
        self._train("relay", venue, self.steps - len(self.waiting))
        del self.waiting[0]

    def finish(self):
        """Each run, with the same one unbroken."""
        assert not self.waiting
        return zip(self._train("relay", SINGLE, None), self._train("unbroken", SINGLE, None), strict=True)

    def _train(self, name, venue, stop):
        optimizers = {"own": {"code": CODE}, "adamw": {}} | ({} if venue.offloads else {"muon": NORMUON})
        length = {"train__steps": self.steps, "train__stop_at_step": stop}
        return [
            venue.train(self.scenes.root / name / optimizer, self.scenes.text, **keys | length)
            for optimizer, keys in optimizers.items()
        ]
