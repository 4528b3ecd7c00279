"""Proving a layout on the user's own hardware: a few steps there, beside the same steps on one process."""

import copy
import math
from dataclasses import dataclass, replace

import torch

from samestep.config import Overrides, RecipeLike, load_recipe
from samestep.console import counted, say
from samestep.errors import InputError
from samestep.model.anatomy import aux_loss_weight
from samestep.model.blueprint import Blueprint
from samestep.model.configuration import without_dropout
from samestep.optim.scaling import LossScale
from samestep.optim.schedule import rate_factors
from samestep.parallel.launch import Launch, read_launch
from samestep.parallel.layouts import build_layout
from samestep.parallel.split import Split, split_step
from samestep.parallel.team import Team, joined
from samestep.training.batches import Batches
from samestep.training.failures import explaining
from samestep.training.job import Job, open_job, require_compiler
from samestep.training.loop import take_step
from samestep.training.starting import agreed_split

# Relative differences that always pass, by the bits of the arithmetic. On a GPU, fp32 means TF32.
FLOORS = {"exact": 1e-4, "tf32": 5e-3, "half": 3e-2}
NOISE_MARGIN = 10
# The first step starts from equal weights, so no model's rounding excuses more than this.
FIRST_STEP_CEILING = 0.2
_MEASURES = ("loss", "grad_norm", "weight_change")


@dataclass(frozen=True)
class Difference:
    """One measure at one step. `difference`, `noise` and `allowed` are relative."""

    measure: str  # loss, grad_norm, or weight_change: the norm of the step's update
    step: int
    found: float
    expected: float
    difference: float
    noise: float  # what rounding alone does to this model on one process
    allowed: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.allowed


@dataclass(frozen=True)
class Verification:
    """`str` gives the table that `samestep verify` prints."""

    launch: str
    differences: list[Difference]

    @property
    def passed(self) -> bool:
        return all(found.passed for found in self.differences)

    def __str__(self) -> str:
        lines = [
            f"{'largest in':<15}{'step':>4}{'here':>14}{'one process':>14}{'difference':>12}{'allowed':>10}"
        ]
        for measure in _MEASURES:
            own = [found for found in self.differences if found.measure == measure]
            worst = max(own, key=lambda found: (not found.passed, found.difference))
            lines.append(
                f"{measure:<15}{worst.step:>4}{worst.found:>14.7g}{worst.expected:>14.7g}"
                f"{worst.difference:>12.1e}{worst.allowed:>10.1e}"
            )
        verdict = "PASSED: it takes" if self.passed else "FAILED: it does not take"
        return "\n".join([self.launch, *lines, f"{verdict} the same steps as one process."])


def verify(recipe: RecipeLike = None, overrides: Overrides = (), *, steps: int = 4) -> Verification:
    """Compare `steps` steps under the present launch with one process. No run folder is written.

    The model must fit on one device. Dropout and auxiliary losses, which depend on how rows are divided,
    are off, and so is the warm-up, in which a step would hardly move the weights.
    """
    if steps < 1:
        raise InputError(f"--steps: should be 1 or more, not {steps}.")
    chosen = load_recipe(load_recipe(recipe, overrides), {"tuning.dropout": 0, "schedule.warmup_steps": 0})
    job = _deterministic(open_job(chosen, read_launch(chosen)))
    job.blueprint.open_weights()
    require_compiler(job)

    with explaining(), joined(job.launch) as team:
        split = agreed_split(job, team, {})
        say(f"Taking {counted(steps, 'step')} under {job.launch}, and then twice on one process.")
        found = _trace(job, team, split, steps)
        expected, noisy = team.on_main(lambda: _references(job, team.alone(), split.rows, steps))
    return Verification(str(job.launch), _compare(found, expected, noisy, _floor(job.launch)))


def _deterministic(job: Job) -> Job:
    config = copy.deepcopy(job.blueprint.config)
    config.update(
        without_dropout(config) | ({"router_aux_loss_coef": 0.0} if aux_loss_weight(config) else {})
    )
    return replace(job, blueprint=Blueprint(job.recipe, config, job.blueprint.pretrained))


def _references(job: Job, team: Team, rows: int, steps: int) -> list[list[list[float]]]:
    """One uncompiled process, and then the same with other rounding."""
    precision = job.launch.precision
    other = ("fp32", rows) if precision != "fp32" else (precision, rows // 2 or 2)

    traces = []
    for its_precision, most_rows in [(precision, rows), other]:
        launch = Launch("single", 1, job.launch.device_type, its_precision)
        plain = {"train.compile": False, "optim.implementation": "torch"}
        plain |= {"tuning.frozen_precision": "fp32"} if its_precision == "fp32" else {}
        recipe = load_recipe(job.recipe, plain)
        alone = replace(job, launch=launch, recipe=recipe)
        alone = replace(alone, blueprint=Blueprint(recipe, job.blueprint.config, job.blueprint.pretrained))
        traces.append(_trace(alone, team, split_step(recipe, launch, most_rows), steps))
    return traces


def _trace(job: Job, team: Team, split: Split, steps: int) -> list[list[float]]:
    """The measures of each step."""
    layout = build_layout(job.assembly(team.device), job.launch, team, split, LossScale(256.0))
    factor = rate_factors(job.recipe.schedule, max(job.steps, steps))

    def weights() -> list[torch.Tensor]:
        return [piece.tensors["weight"].to("cpu", copy=True) for piece in layout.slices() if piece.owned]

    trace, before = [], weights()
    with Batches(job, layout, 0) as batches:
        for step in range(steps):
            rows = batches.take()
            outcome = take_step(layout, rows, factor(step), lambda: None)
            after = weights()
            squares = sum(float((new - old).square().sum()) for new, old in zip(after, before, strict=True))
            trace.append(
                [outcome.loss_sum / rows.trained, outcome.grad_norm, math.sqrt(sum(team.gather(squares)))]
            )
            before = after
    return trace


def _compare(
    found: list[list[float]], expected: list[list[float]], noisy: list[list[float]], floor: float
) -> list[Difference]:
    differences = []
    for index, measure in enumerate(_MEASURES):
        noise = 0.0
        for step, values in enumerate(zip(found, expected, noisy, strict=True), start=1):
            here, there, beside = (measures[index] for measures in values)
            noise = max(noise, _relative(beside, there))
            allowed = min(max(floor, NOISE_MARGIN * noise), FIRST_STEP_CEILING if step == 1 else 1e9)
            differences.append(Difference(measure, step, here, there, _relative(here, there), noise, allowed))
    return differences


def _relative(found: float, expected: float) -> float:
    if not (math.isfinite(found) and math.isfinite(expected)):
        return math.inf
    return abs(found - expected) / max(abs(expected), 1e-12)


def _floor(launch: Launch) -> float:
    return FLOORS[
        "half" if launch.precision != "fp32" else "tf32" if launch.device_type == "cuda" else "exact"
    ]
