"""Whether a user's objective gives the same step on every layout, found on a few rows with random scores."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from samestep.config import Recipe
from samestep.data.rows import Rows
from samestep.errors import InputError
from samestep.model.divergence import AtTheHead
from samestep.model.head import FullLogits
from samestep.model.inputs import Inputs
from samestep.model.scores import Batch, Scores
from samestep.model.seeds import seed_torch
from samestep.objectives.base import Objective, checked_sums

_LOSS, _COUNT = "(loss)", "(count)"
_DRAWS = 6  # of an objective that is random


def try_objective(objective: Objective, rows: Rows, device: torch.device, recipe: Recipe) -> list[str]:
    """Call it on `rows` together and apart. Returns the names of its other sums."""
    logits = torch.randn(*rows.targets.shape, 2, generator=torch.Generator().manual_seed(0))

    def sums_of(seed: int, part: slice = slice(None)) -> dict[str, float]:
        seed_torch(seed, device)
        inputs = Inputs.of_rows(rows[part], len(rows[part]), packed=recipe.data.packed)
        if recipe.data.kind == "preference":
            inputs = replace(inputs, reference=torch.zeros(inputs.input_ids.shape))
        states = inputs.select(logits[part]).to(device).requires_grad_()
        teacher = _undecided if recipe.objective.teacher else None
        is_whole = part == slice(None)
        return _sums(objective, states, inputs, teacher, needs_gradient=is_whole and inputs.trained > 0)

    def apart(seed: int, key: str) -> list[float]:
        return [sums_of(seed + row, slice(row, row + 1)).get(key, 0.0) for row in range(len(rows))]

    with torch.random.fork_rng(devices=[]):
        whole, again, redrawn = sums_of(0), sums_of(0), sums_of(1)
        for key, value in whole.items():
            name, parts = key.strip("()"), apart(0, key)
            if key in (_LOSS, _COUNT) and abs(again[key] - value) > 1e-6 * abs(value):
                _refuse(
                    objective,
                    f"{name} is {value:.7g}, and then {again[key]:.7g} for the same rows, so it would change "
                    "with the micro-batch and at a resume. Keep no state between calls, and draw only from "
                    "torch's global generator",
                )

            if redrawn == whole:
                is_mean = abs(sum(parts) - value) > 1e-3 * sum(map(abs, parts))
            else:  # a mean is then several times too small at each draw
                seeds = range(0, _DRAWS * len(rows), len(rows))
                is_mean = all(sum(apart(s, key)) / (sums_of(s).get(key) or math.inf) > 1.5 for s in seeds)
            if is_mean:
                _refuse(
                    objective,
                    f"{name} is {value:.4g} for {len(rows)} rows together, and {sum(parts):.4g} for the same "
                    "rows apart, so it would change with the micro-batch. Return a sum over the rows, not a "
                    "mean: it is divided later",
                )
    return [key for key in whole if key not in (_LOSS, _COUNT)]


def _undecided(inputs: Inputs) -> AtTheHead:
    return AtTheHead(_TwoLogits(), inputs.targets.new_zeros(inputs.trained, 2, dtype=torch.float32), inputs)


def _sums(
    objective: Objective,
    states: Tensor,
    inputs: Inputs,
    teacher: Callable[[Inputs], AtTheHead] | None,
    *,
    needs_gradient: bool,
) -> dict[str, float]:
    there = inputs.to(states.device)
    batches = [Batch.of(there), Batch.of(inputs)]
    given = [copy.deepcopy(batch) for batch in batches]
    scores = Scores(_TwoLogits(), states, there, 1.0, teacher)
    loss, others = checked_sums(objective, objective.loss(scores, given[0]))
    count = torch.as_tensor(objective.count(given[1]))

    if count.numel() != 1:
        _refuse(objective, f"count has the shape {list(count.shape)}. Return its sum")
    for batch, after in zip(batches, given, strict=True):
        for key, tensor in vars(batch).items():
            if not torch.equal(tensor, getattr(after, key)):
                _refuse(objective, f"code writes into batch.{key}. Leave it as it is, and mask the scores")

    leaves = _leaves(loss)
    if other := [leaf for leaf in leaves if leaf is not states]:
        _refuse(
            objective,
            f"loss has a gradient for a tensor of its own, of shape {list(other[0].shape)}, which nothing "
            "would train. Detach it, or make it a parameter of the model",
        )
    if needs_gradient and not leaves:
        _refuse(objective, "loss has no gradient from `scores`")
    return {
        key: torch.as_tensor(value).item() for key, value in {**others, _LOSS: loss, _COUNT: count}.items()
    }


def _leaves(loss: Tensor) -> list[Tensor]:
    """The tensors to which a backward pass would give a gradient."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def _refuse(objective: Objective, finding: str) -> NoReturn:
    raise InputError(f"objective: {type(objective).__name__}'s {finding}.")


class _TwoLogits(FullLogits):
    """Every target is the first of two tokens."""

    def scores(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return super().scores(logits, torch.zeros_like(targets))

    def loss(self, logits: Tensor, targets: Tensor, scale: float) -> Tensor:
        return super().loss(logits, torch.zeros_like(targets), scale)
