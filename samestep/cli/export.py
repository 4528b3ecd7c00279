"""Write any checkpoint as a stock Transformers model."""

import argparse

from samestep.cli._arguments import add_trust, keywords


def step(word: str) -> int | str:
    return word if word == "best" else int(word)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN", help="a run's folder, or one checkpoint's")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new folder for the model")
    parser.add_argument(
        "--step", type=step, help="the checkpoint's step, or best; by default the newest whole one"
    )
    parser.add_argument(
        "--base", metavar="MODEL", help="after tuning: the base model, if it is needed and has moved"
    )
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="of the weights")
    parser.add_argument(
        "--average", type=int, default=1, metavar="N", help="the mean of the last N checkpoints, up to --step"
    )
    parser.add_argument(
        "--gguf", metavar="TYPE", help="also a GGUF file and Ollama's Modelfile: f16, q8_0, q4_k_m and so on"
    )
    add_trust(parser)


def run(args: argparse.Namespace) -> None:
    from samestep.checkpoint.export import export
    from samestep.console import say

    say(f"Wrote {export(args.run_dir, **keywords(args, 'run_dir'))}")
