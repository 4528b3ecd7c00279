"""Proving a layout on the user's own hardware: a few steps there, beside the same steps on one process."""

import copy
import math
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from samestep.config import Overrides, RecipeLike, load_recipe
from samestep.console import counted, say
from samestep.errors import InputError
from samestep.model.anatomy import aux_loss_weight
from samestep.model.configuration import without_dropout
from samestep.model.device_memory import release_memory
from samestep.model.inputs import Inputs
from samestep.model.spec import ModelSpec
from samestep.optim.scaling import LossScale
from samestep.optim.schedule import rate_factors
from samestep.parallel.launch import Launch, read_launch
from samestep.parallel.layouts import build_layout
from samestep.parallel.micro_batching import MicroBatching, micro_batching
from samestep.parallel.world import World, joined
from samestep.training.batches import Batches
from samestep.training.failures import explaining
from samestep.training.fallbacks import PLAIN_FORMS, eager_blocks, with_sound_paths
from samestep.training.job import Job, open_job, require_compiler
from samestep.training.loop import take_fitting_step
from samestep.training.memory import capacity_of, fitting_batching
from samestep.training.starting import agreed_batching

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
    job.spec.open_weights()
    require_compiler(job)

    with explaining(), joined(job.launch) as world:
        batching = agreed_batching(job, world, {})
        job = with_sound_paths(job, world, batching.rows)
        say(f"Taking {counted(steps, 'step')} under {job.launch}, and then twice on one process.")
        found = _trace(job, world, batching, steps)
        expected, noisy = world.on_main(lambda: _references(job, world.alone(), batching.rows, steps))
    return Verification(str(job.launch), _compare(found, expected, noisy, FLOORS[job.launch.rounding]))


def _deterministic(job: Job) -> Job:
    config = copy.deepcopy(job.spec.config)
    config.update(
        without_dropout(config) | ({"router_aux_loss_coef": 0.0} if aux_loss_weight(config) else {})
    )
    return replace(job, spec=ModelSpec(job.recipe, config, job.spec.pretrained))


def _references(job: Job, world: World, rows: int, steps: int) -> list[list[list[float]]]:
    """One process on the plain paths, and then the same with other rounding."""
    alone, batching = _alone(job, job.launch.precision, rows, world.device)
    if job.launch.precision == "fp32":
        other = alone, micro_batching(alone.recipe, alone.launch, batching.rows // 2 or 2)
    else:
        other = _alone(job, "fp32", rows, world.device)
    return [
        _trace(its_job, world, its_batching, steps) for its_job, its_batching in [(alone, batching), other]
    ]


def _alone(job: Job, precision: str, rows: int, device: torch.device) -> tuple[Job, MicroBatching]:
    """It holds the whole model, and perhaps in twice the bytes, so `rows` at a time need not fit."""
    keys = {"train.micro_batch_size": "auto"} | (
        {"tuning.frozen_precision": "fp32"} if precision == "fp32" else {}
    )
    recipe, launch = load_recipe(job.recipe, keys), Launch("single", 1, job.launch.device_type, precision)
    spec = ModelSpec(recipe, job.spec.config, job.spec.pretrained)
    plain = dict.fromkeys(PLAIN_FORMS, "a reference takes none")

    alone = replace(job, recipe=recipe, launch=launch, spec=spec, fallbacks=plain)
    return alone, micro_batching(recipe, launch, min(rows, fitting_batching(alone, capacity_of(device)).rows))


def _trace(job: Job, world: World, batching: MicroBatching, steps: int) -> list[list[float]]:
    """The measures of each step."""
    release_memory(world.device)  # of the trace before
    layout = build_layout(job.builder(world.device), job.launch, world, batching, LossScale(256.0))
    factor, few = (
        rate_factors(job.recipe.schedule, max(job.steps, steps)),
        torch.zeros(1, 2, dtype=torch.int64),
    )
    layout.ask(Inputs.of(few, few), "token_losses")  # the first call holds full logits

    def weights() -> list[torch.Tensor]:
        return [piece.tensors["weight"].to("cpu", copy=True) for piece in layout.slices() if piece.owned]

    trace, before = [], weights()
    with closing(layout), Batches(job, layout, 0) as batches, explaining(layout):
        for step in range(steps):
            rows, outcome = take_fitting_step(job, layout, batches, step, factor(step), lambda: None)
            after = weights()
            squares = sum(float((new - old).square().sum()) for new, old in zip(after, before, strict=True))
            trace.append(
                [outcome.loss_sum / rows.trained, outcome.grad_norm, math.sqrt(sum(world.gather(squares)))]
            )
            before = after
        eager_blocks(layout)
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
