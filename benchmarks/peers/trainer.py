"""Transformers' Trainer on a stock GPT-2."""

import json
import sys
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from benchmarks.peers.timing import QUIET_CPU, StepTimes


def main(config: dict[str, Any], rows: int, seq_len: int, steps: int, compile: bool, out: str) -> None:
    model = GPT2LMHeadModel(
        GPT2Config(**config, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50257, (rows * steps, seq_len))]
    settings = TrainingArguments(
        out,
        per_device_train_batch_size=rows,
        max_steps=steps,
        weight_decay=0.1,
        torch_compile=compile,
        **QUIET_CPU,
    )
    Trainer(model, settings, train_dataset=data, callbacks=[times := StepTimes()]).train()
    print("\n" + json.dumps({"step_seconds": times.seconds}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
