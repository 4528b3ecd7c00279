"""Distillation (Hinton et al., 2015)."""

from dataclasses import dataclass

from torch import Tensor

from samestep.model.scores import Batch, Scores
from samestep.objectives.base import Objective, Sums


@dataclass(frozen=True)
class Distillation(Objective):
    """The KL divergence from the teacher's distribution to the student's, for each trained token."""

    temperature: float = 1.0
    sft_weight: float = 0.0

    def loss(self, scores: Scores, batch: Batch) -> tuple[Tensor, Sums]:
        divergence = scores.divergence(self.temperature)
        if not self.sft_weight:
            return divergence, {}
        sums = {"divergence": divergence, "cross_entropy": scores.cross_entropy}
        return divergence + self.sft_weight * scores.cross_entropy, sums
