"""Arguments of the commands that run a finished model: eval, generate and chat."""

import argparse
from typing import Any


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub id, a model folder or a run folder")
    group = parser.add_argument_group("loading")
    group.add_argument("--tokenizer", help="for a model saved without one: any tokenizer a recipe can name")
    group.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")
    group.add_argument(
        "--precision",
        default="auto",
        choices=["auto", "fp32", "bf16", "fp16"],
        help="auto is bf16 on a GPU that has it, and fp32 elsewhere",
    )


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"tokenizer": args.tokenizer, "device": args.device, "precision": args.precision}


def add_sampling(parser: argparse.ArgumentParser) -> None:
    from samestep.config.evaluation import STREAMED, Sampling

    parser.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    group = parser.add_argument_group("sampling")
    for name, default in STREAMED:
        flag, about = f"--{name.replace('_', '-')}", Sampling.model_fields[name].description
        if isinstance(default, bool):
            group.add_argument(flag, action="store_true", help=about)
        else:
            about = f"{about} (default: {default})"
            group.add_argument(flag, type=type(default), default=default, metavar="N", help=about)
    group.add_argument(
        "--seed", type=int, default=0, metavar="N", help="Another seed, another reply. (default: 0)"
    )


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    from samestep.config.evaluation import Sampling

    return {name: getattr(args, name) for name in ["system", "seed", *Sampling.model_fields]}


def show(piece: str) -> None:
    print(piece, end="", flush=True)
