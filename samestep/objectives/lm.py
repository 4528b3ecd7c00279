"""Predicting the next token."""

from dataclasses import dataclass

from torch import Tensor

from samestep.model.scores import Batch, Scores
from samestep.objectives.base import Objective, Sums


@dataclass(frozen=True)
class LanguageModeling(Objective):
    """The cross-entropy, plus `z_loss` times the squared logsumexp, as in PaLM."""

    z_loss: float = 0.0

    def loss(self, scores: Scores, batch: Batch) -> tuple[Tensor, Sums]:
        if not self.z_loss:
            return scores.cross_entropy, {}
        cross_entropy, penalty = -scores.logprobs.sum(), self.z_loss * scores.logsumexp.square().sum()
        return cross_entropy + penalty, {"cross_entropy": cross_entropy, "z_loss": penalty}
