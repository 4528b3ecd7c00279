"""One epoch of Self-Instruct's seed tasks on a small Llama with SmolLM2's tokenizer, beside TRL."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, Run, alternate, median, peer, python, samestep

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN, ROWS = 512, 2
LLAMA = {
    "num_hidden_layers": 6,
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
# TRL turns both of these on by default. Few CPUs multiply bf16 fast, and recomputing takes time.
FAIR = {"bf16": False, "gradient_checkpointing": False}
# Each takes about as many tokens a step as samestep does.
VARIANTS = {
    "padded": FAIR | {"per_device_train_batch_size": 8},
    "packed": FAIR | {"per_device_train_batch_size": ROWS, "packing": True},
    "packed, a row at a time": FAIR
    | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS, "packing": True},
}
STOCK_LOSS = {"packed, with the model's own loss": VARIANTS["packed, a row at a time"] | {"stock_loss": True}}


def measure(tasks: Path, repeats: int, variants: dict[str, Any]) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = _write_examples(tasks, folder / "examples.jsonl")
        recipe = {
            "tokenizer": TOKENIZER,
            "model": {"arch": "llama", "config": LLAMA},
            "data": {"kind": "chat", "train": str(data), "seq_len": SEQ_LEN, "val_fraction": 0},
            "train": {"epochs": 1, "batch_tokens": ROWS * SEQ_LEN},
        }
        samestep(recipe, folder / "start", {"train.stop_at_step": 0})
        python("-m", "samestep", "export", folder / "start", "--out", folder / "model")

        def theirs(options: dict[str, Any], out: Path) -> Run:
            run = peer("sft", model=folder / "model", data=data, out=out, options=options)
            return Run(run.step_seconds, run.peak_gib, {"tokens": run.facts["epoch_tokens"]})

        contenders: dict[str, dict[str, Callable[[Path], Run]]] = {
            "samestep": {"eager": lambda out: samestep(recipe, out, {})},
            "TRL": {name: partial(theirs, options) for name, options in variants.items()},
        }
        results = alternate(contenders, repeats, lambda run: sum(run.step_seconds))

    ours, trl = (
        median(runs, lambda run: run.facts["tokens"] / sum(run.step_seconds)) for _, runs in results.values()
    )
    told = f"TRL: {trl:,.0f} tokens/s ({results['TRL'][0]})"
    return [Row("Instruction epoch", told, f"{ours:,.0f} tokens/s", f"{ours / trl:.2f}x", "3x")]


def _write_examples(tasks: Path, path: Path) -> Path:
    """Those that fit in a row, so that neither program cuts or drops any."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer, room = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json")), SEQ_LEN - 32
    with path.open("w") as file:
        for task in map(json.loads, tasks.read_text().splitlines()):
            [instance] = task["instances"]
            prompt, reply = (
                "\n\n".join(filter(None, [task["instruction"], instance["input"]])),
                instance["output"],
            )
            if len(tokenizer.encode(prompt + reply)) <= room:
                turns = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": reply}]
                print(json.dumps({"prompt": turns[0], "completion": turns[1]}), file=file)
    return path
