"""The learning rate as a function of the optimizer step."""

from collections.abc import Callable

import torch
from transformers import optimization

from samestep.config.training import Schedule


def rate_factors(schedule: Schedule, steps: int) -> Callable[[int], float]:
    """From the number of updates done to the share of the peak rate that the next one uses."""
    # Transformers builds a schedule around an optimizer. Only its function is kept, which has no state.
    holder = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    warmup, floor = schedule.warmup(steps), schedule.min_lr_ratio

    if schedule.name == "constant":
        built = optimization.get_constant_schedule_with_warmup(holder, warmup)
    elif schedule.name == "wsd":
        return _warmup_stable_decay(schedule, steps)
    elif floor:
        built = optimization.get_cosine_with_min_lr_schedule_with_warmup(
            holder, warmup, steps, min_lr_rate=floor
        )
    else:
        built = optimization.get_cosine_schedule_with_warmup(holder, warmup, steps)
    return built.lr_lambdas[0]


def _warmup_stable_decay(schedule: Schedule, steps: int) -> Callable[[int], float]:
    """Transformers' own starts its warm-up at the floor, unlike its other schedules."""
    warmup, floor = schedule.warmup(steps), schedule.min_lr_ratio
    decay = max(min(round(steps * schedule.decay_fraction), steps - warmup), 1)

    def factor(done: int) -> float:
        if done < warmup:
            return done / warmup
        return floor + (1 - floor) * min((steps - done) / decay, 1.0)

    return factor
