import math

import pytest

from samestep.config.training import Schedule
from samestep.optim.schedule import rate_factors


def factors(steps, **keys):
    return [rate_factors(Schedule(**keys), steps)(done) for done in range(steps)]


@pytest.mark.parametrize("floor", [0, 0.1])
def test_cosine_warms_up_from_zero_and_falls_towards_its_floor(floor):
    falling = [floor + (1 - floor) * (1 + math.cos(math.pi * k / 6)) / 2 for k in range(6)]
    assert factors(10, warmup_steps=4, min_lr_ratio=floor) == pytest.approx([0, 0.25, 0.5, 0.75, *falling])


def test_wsd_holds_its_peak_and_then_falls_in_a_line():
    found = factors(10, name="wsd", warmup_steps=2, decay_fraction=0.4, min_lr_ratio=0.2)
    assert found == pytest.approx([0, 0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4])


def test_constant_only_warms_up():
    assert factors(4, name="constant", warmup_steps=2) == [0, 0.5, 1, 1]
