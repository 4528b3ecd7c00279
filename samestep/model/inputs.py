"""Rows as a model takes them."""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from samestep.data.rows import IGNORE


@dataclass(frozen=True)
class Inputs:
    input_ids: Tensor  # [rows, length]
    targets: Tensor  # [trained]
    chosen: Tensor | None = None  # [trained]: where the targets are among all positions; None for everywhere
    position_ids: Tensor | None = None  # [rows, length]; restarts isolate examples, unless `visible` is given
    visible: Tensor | None = None  # [rows, length, length]: the keys that each query may attend to

    @classmethod
    def of(
        cls,
        input_ids: Tensor,
        targets: Tensor,
        position_ids: Tensor | None = None,
        visible: Tensor | None = None,
    ) -> Self:
        """Pick out the trained positions while the tensors are on the CPU, where that costs no sync."""
        flat = targets.flatten()
        chosen = (flat != IGNORE).nonzero()[:, 0]
        if len(chosen) == len(flat):
            return cls(input_ids, flat, None, position_ids, visible)
        return cls(input_ids, flat[chosen], chosen, position_ids, visible)

    @property
    def trained(self) -> int:
        return len(self.targets)

    def to(self, device: torch.device) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            if device.type == "cuda" and tensor.is_cpu:
                return tensor.pin_memory().to(device, non_blocking=True)
            return tensor.to(device)

        present = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: moved(value) for name, value in present.items() if value is not None})

    def examples(self) -> Tensor:
        """The number of each token's example, counted through all rows: [rows, length]."""
        starts = torch.zeros_like(self.input_ids, dtype=torch.bool)
        if self.position_ids is not None:
            starts = self.position_ids == 0
        starts[:, 0] = True
        return starts.flatten().cumsum(0).view_as(starts) - 1

    def unpadded(self) -> Tensor:
        """The tokens of examples that have a target, and in any case the first: [rows, length]."""
        examples = self.examples().flatten()
        trained = examples if self.chosen is None else examples[self.chosen]
        kept = torch.zeros_like(examples, dtype=torch.bool).index_fill_(0, trained, True)[examples]
        kept[0] = True
        return kept.view_as(self.input_ids)

    def select(self, values: Tensor) -> Tensor:
        """From [rows, length, width] to [trained, width]."""
        flat = values.flatten(0, 1)
        return flat if self.chosen is None else flat.index_select(0, self.chosen)

    def spread(self, values: Tensor) -> Tensor:
        """From [trained] to [rows, length], with 0 elsewhere."""
        if self.chosen is not None:
            values = values.new_zeros(self.input_ids.numel()).index_copy_(0, self.chosen, values)
        return values.view(self.input_ids.shape)
