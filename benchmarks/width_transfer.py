"""AdamW's best rate for a Llama of width 64 and of width 512, with `optim.base_width` and without."""

import json
import math
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, printed_json, python

NARROW, WIDE = 64, 512
FIRST_RATE = 8e-3


def measure(text: Path) -> list[Row]:
    found = printed_json(python("-m", "benchmarks.width_transfer", text)[0], "narrow")
    best = {name: min(curve, key=lambda point: point[1]) for name, curve in found.items()}
    told = {name: f"{rate:g} (loss {loss:.3f})" for name, (rate, loss) in best.items()}
    moves = {name: 2 ** abs(math.log2(rate / best["narrow"][0])) for name, (rate, _) in best.items()}
    return [
        Row(
            f"Best rate at width {WIDE}; at {NARROW} it is {told['narrow']}",
            f"Without `optim.base_width`: {told['plain']}",
            told["scaled"],
            f"moves {moves['scaled']:g}x, not {moves['plain']:g}x",
            "2x",
        )
    ]


def search(loss_at: Callable[[float], float], rate: float) -> dict[float, float]:
    """The losses met on the way, by factors of two, to a rate that does better than both its neighbours."""
    losses: dict[float, float] = {}
    while missing := [near for near in (rate, rate / 2, rate * 2) if near not in losses]:
        losses[missing[0]] = loss_at(missing[0])
        rate = min(losses, key=losses.__getitem__)
    return losses


def _loss(text: str, width: int, base_width: int | None, rate: float) -> float:
    from samestep import train
    from samestep.errors import TrainingError

    config = {
        "num_hidden_layers": 2,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_attention_heads": width // 32,
        "max_position_embeddings": 64,
    }
    recipe = {
        "tokenizer": "chars",
        "model": {"arch": "llama", "config": config},
        "data": {"train": text, "val_fraction": 0.1, "seq_len": 64},
        "train": {"steps": 100, "batch_tokens": 256, "device": "cpu"},
        "optim": {"lr": rate, "weight_decay": 0, "base_width": base_width},
        "schedule": {"name": "wsd", "warmup_steps": 10, "decay_fraction": 0.75},
        "eval": {"every": 0, "tokens": 8192},
    }
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return train(recipe, {"run_dir": Path(scratch, "run")}).metrics["val_loss"]
        except TrainingError:  # it diverged
            return math.inf


def main(text: str) -> None:
    narrow = search(partial(_loss, text, NARROW, None), FIRST_RATE)
    best = min(narrow, key=narrow.__getitem__)
    curves = {
        "narrow": narrow,
        "scaled": search(partial(_loss, text, WIDE, NARROW), best),
        "plain": search(partial(_loss, text, WIDE, None), best * NARROW / WIDE),
    }
    print(json.dumps({name: sorted(losses.items()) for name, losses in curves.items()}))


if __name__ == "__main__":
    main(sys.argv[1])
