"""The peak memory of a step of a small Gemma 2, whose head has a soft cap and 256,000 rows, in fp32."""

import tempfile
from pathlib import Path

from benchmarks.harness import Row, alternate, median, peer, samestep, write_tokens

CONFIG = {
    "vocab_size": 256_000,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "final_logit_softcapping": 30.0,
}
ROWS, SEQ_LEN = 8, 128
STEPS = 2  # the first has no optimizer state yet


def measure(repeats: int) -> list[Row]:
    """Both take all the rows at once."""
    with tempfile.TemporaryDirectory() as scratch:
        recipe = {
            "tokenizer": "bytes",  # the memory does not depend on which ids occur
            "model": {"arch": "gemma2", "config": CONFIG},
            "data": {"train": str(write_tokens(Path(scratch), 100_000, 256)), "seq_len": SEQ_LEN},
            "train": {"steps": STEPS, "batch_tokens": ROWS * SEQ_LEN, "micro_batch_size": ROWS},
            "eval": {"tokens": 0},
        }
        sizes = {"config": CONFIG, "rows": ROWS, "seq_len": SEQ_LEN, "steps": STEPS}
        contenders = {
            "samestep": {"eager": lambda out: samestep(recipe, out, {"train.compile": False})},
            "stock": {"eager": lambda _: peer("plain", arch="gemma2", **sizes)},
        }
        results = alternate(contenders, repeats, lambda run: run.steady_seconds)

    ours, theirs = (median(runs, lambda run: run.peak_gib) for _, runs in results.values())
    work = f"Step: Gemma 2 of width {CONFIG['hidden_size']}, its own vocabulary, {ROWS} x {SEQ_LEN}"
    return [
        Row(
            work,
            f"plain loop: {theirs:.2f} GiB",
            f"{ours:.2f} GiB",
            f"{ours / theirs:.2f}x the memory",
            "0.4x",
        )
    ]
