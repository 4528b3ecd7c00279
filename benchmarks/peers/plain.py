"""A plain PyTorch loop over a stock model."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def main(
    config: dict[str, Any],
    rows: int,
    seq_len: int,
    steps: int,
    compile: bool = False,
    device: str = "cpu",
    tf32: bool = False,
    bf16: bool = False,
    accumulation: int = 1,
    arch: str = "gpt2",
) -> None:
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0) if arch == "gpt2" else {}
    settings = AutoConfig.for_model(arch, **config, **no_dropout, use_cache=False)
    model = AutoModelForCausalLM.from_config(settings).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
    forward = torch.compile(model) if compile else model

    seconds = []
    for micro_batches in torch.randint(
        settings.vocab_size, (steps, accumulation, rows, seq_len), device=device
    ):
        began = time.perf_counter()
        for ids in micro_batches:
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                loss = forward(ids, labels=ids).loss / accumulation
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - began)

    on_gpu = {"peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30} if device == "cuda" else {}
    print("\n" + json.dumps({"step_seconds": seconds, **on_gpu}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
