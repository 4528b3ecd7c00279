"""Tokens with a planted stretch of garbage, in the order in which they are trained."""

import random

import numpy as np

from samestep import load_recipe
from tests.tiny import WORDS, tiny_recipe

STEP_TOKENS = 4 * 16


def write_planted(path, garbage=(), steps=200):
    """`garbage` are the steps, from 1, whose rows are bytes that no word has."""
    tokens = np.frombuffer(" ".join(random.Random(0).choices(WORDS, k=20 * steps)).encode(), np.uint8)
    tokens = tokens[: steps * STEP_TOKENS].astype(np.uint16)
    for step in garbage:
        first = (step - 1) * STEP_TOKENS + 1  # token 0 is no target
        tokens[first : first + STEP_TOKENS - 1] = np.random.default_rng(step).integers(
            128, 256, STEP_TOKENS - 1
        )
    np.save(path, tokens)
    return path


def planted_recipe(run_dir, data, **keys):
    usual = {
        "model.config.n_layer": 2,
        "data.shuffle": False,
        "train": {"steps": 60, "batch_tokens": STEP_TOKENS, "micro_batch_size": 4},
        "optim": {"lr": 0.01, "clip": 1.0},
        "checkpoint": {"every": 4, "keep": 1},
    }
    changes = {key.replace("__", "."): value for key, value in keys.items()}
    return load_recipe(load_recipe(tiny_recipe(run_dir, data), usual), changes)


def has_garbage(rows):
    return any(token >= 128 for row in rows for token in row.targets)
