"""The least change to a recipe with which its run would fit a device."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from samestep.config import load_recipe
from samestep.errors import InputError
from samestep.optim.rules import choose_rule
from samestep.training.job import Job


def overrides_to_fit(job: Job, capacity: int) -> list[str]:
    """Empty if none that is tried is enough."""
    keys: dict[str, Any] = {}
    for more in _remedies(job):
        keys = {key: value for key, value in (keys | more).items() if value is not None}
        with suppress(InputError):  # it does not go with the rest of the recipe
            if _needed(job, keys, capacity) <= capacity:
                return [f"{key}={str(value).lower()}" for key, value in keys.items()]
    return []


def _remedies(job: Job) -> Iterator[dict[str, Any]]:
    """Each on top of those before it, from those that keep the step to those that change it most."""
    train, tuning = job.recipe.train, job.recipe.tuning
    if train.micro_batch_size != "auto":
        yield {"train.micro_batch_size": "auto"}
    if not train.activation_checkpointing:
        yield {"train.activation_checkpointing": True}
    if tuning.method == "full" and job.rule.name == "adamw" and not job.rule.own:
        yield {"optim.name": "adamw_8bit"}
    if not job.spec.pretrained:
        return
    if tuning.method != "lora":
        yield {"tuning.method": "lora", "optim.name": None}
    if not tuning.quantize:
        yield {"tuning.quantize": "int8"}
    if tuning.quantize != "nf4":
        yield {"tuning.quantize": "nf4"}


def _needed(job: Job, keys: dict[str, Any], capacity: int) -> int:
    recipe = load_recipe(job.recipe, keys)
    spec = job.spec if recipe.tuning == job.recipe.tuning else job.spec.changed(recipe=recipe)
    rule = choose_rule(spec.meta_model, recipe.optim, job.rule.own, torch.device("cpu"))
    changed = replace(job, recipe=recipe, spec=spec, rule=rule)
    models = [replace(changed.memory_model(start), recipe=own) for start, own in recipe.by_phase().items()]
    return max(model.estimate(model.fitting_batching(capacity)).total for model in models)
