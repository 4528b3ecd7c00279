"""GPT-2 124M at context 1,024 on one CUDA GPU, as each means of speed is added. It needs no network.

python -m benchmarks.gpu [--rows 32] [--steps 20]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.harness import Run, peer, samestep, write_tokens
from samestep.training.arithmetic import peak_tokens_per_s

SEQ_LEN = 1024
LLM_C_ON_H100 = 468_000  # tokens/s
PLAIN = {
    "plain loop, fp32": {},
    "+ TF32": {"tf32": True},
    "+ bf16": {"tf32": True, "bf16": True},
    "+ compilation": {"tf32": True, "bf16": True, "compile": True},
}
OURS = {
    "samestep, bf16, uncompiled": {"train.compile": False},
    "+ compilation and the fused loss": {"train.compile": True},
    "+ coordinate-descent tuning": {"train.compile": True, "train.coordinate_descent_tuning": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=32, help="in a step; 32 needs about 60 GiB in fp32")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("no CUDA device")

    with torch.device("meta"):
        most = peak_tokens_per_s(GPT2LMHeadModel(GPT2Config()), SEQ_LEN, torch.device("cuda"), torch.bfloat16)
    hardware = torch.cuda.get_device_name()
    print(f"{hardware}, torch {torch.__version__}; llm.c reports {LLM_C_ON_H100:,} tokens/s on an H100\n")
    print("| Program | Tokens/s | MFU of bf16's peak | Peak GiB |\n|---|---|---|---|")

    def show(name: str, run: Run) -> None:
        rate = args.rows * SEQ_LEN / run.steady_seconds
        peak = run.facts.get("peak_memory_gib", run.peak_gib)
        print(
            f"| {name} | {rate:,.0f} | {f'{rate / most:.1%}' if most else 'unknown'} | {peak:.1f} |",
            flush=True,
        )

    for name, options in PLAIN.items():
        show(
            name,
            peer(
                "plain",
                config={},
                rows=args.rows,
                seq_len=SEQ_LEN,
                steps=args.steps,
                device="cuda",
                **options,
            ),
        )

    for name, keys in OURS.items():
        with tempfile.TemporaryDirectory() as scratch:
            recipe = {
                "tokenizer": "bytes",  # GPT-2's would need the network; the head is as large as with it
                "model": {"config": {"vocab_size": 50257}},
                "data": {"train": str(write_tokens(Path(scratch, "data"), 1 << 22, 256)), "seq_len": SEQ_LEN},
                "train": {"steps": args.steps, "batch_tokens": args.rows * SEQ_LEN, "precision": "bf16"},
                "eval": {"tokens": 0},
            }
            show(name, samestep(recipe, Path(scratch, "run"), {"train.device": "cuda", **keys}))


if __name__ == "__main__":
    main()
