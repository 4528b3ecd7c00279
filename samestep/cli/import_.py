"""Convert a nanoGPT checkpoint or a state dict to a stock model, or an axolotl config to a recipe."""

import argparse

from samestep.cli._arguments import keywords
from samestep.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="FILE", help="a .pt or .safetensors file, or axolotl's YAML")
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="the model folder, or the recipe, to write"
    )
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
    if args.checkpoint.lower().endswith((".yml", ".yaml")):
        from samestep.convert.axolotl import import_recipe

        if flags := keywords(args, "checkpoint", "out"):
            raise InputError(f"--{next(iter(flags))}: is for a checkpoint. Leave it out for a config.")
        import_recipe(args.checkpoint, args.out)
        return

    from samestep.convert.importing import import_checkpoint

    import_checkpoint(**keywords(args))
