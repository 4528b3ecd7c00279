"""Convert a nanoGPT or build-nanogpt checkpoint, or a bare state dict, to a stock model folder."""

import argparse

from samestep.cli._arguments import keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a .pt or .safetensors file")
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    parser.add_argument(
        "--tokenizer",
        help="what the model was trained with: as the recipe key, or a character model's meta.pkl; "
        "by default nanoGPT's own meta.pkl, the tokenizer beside --config, or gpt2",
    )
    parser.add_argument("--heads", type=int, metavar="N", help="attention heads of a bare GPT state dict")
    parser.add_argument(
        "--gelu",
        choices=["exact", "tanh"],
        help="a GPT's activation: exact in nanoGPT, tanh in build-nanogpt",
    )
    parser.add_argument(
        "--config", help="for a Llama state dict: its config.json, a folder with one, or a Hub id"
    )


def run(args: argparse.Namespace) -> None:
    from samestep.convert.importing import import_checkpoint

    import_checkpoint(**keywords(args))
