"""Dynamic loss scaling, which keeps small gradients from vanishing in fp16."""

from dataclasses import dataclass, replace
from typing import Self

GROWTH_INTERVAL = 1000


@dataclass(frozen=True)
class LossScale:
    value: float = 65536.0
    good_steps: int = 0

    @property
    def at_floor(self) -> bool:
        """An overflow now is no longer the scale's fault."""
        return self.value <= 1

    def after(self, *, overflow: bool) -> Self:
        if overflow:
            return replace(self, value=max(self.value / 2, 1.0), good_steps=0)
        if self.good_steps + 1 == GROWTH_INTERVAL:
            return replace(self, value=self.value * 2, good_steps=0)
        return replace(self, good_steps=self.good_steps + 1)
