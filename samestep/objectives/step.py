"""An objective over one whole step: summed over micro-batches and processes, and divided once."""

import torch
from torch import Tensor

from samestep.model.language_model import StepLoss
from samestep.model.scores import Batch, Scores
from samestep.model.teacher import Teacher
from samestep.objectives.base import Objective, checked_sums


class MeanLoss(StepLoss):
    """`count` and `tokens`, those that are trained, are the step's, over all processes."""

    def __init__(
        self, objective: Objective, count: float, tokens: int, loss_scale: float, teacher: Teacher | None
    ) -> None:
        self._objective, self._loss_scale, self.teacher = objective, loss_scale, teacher
        self.count, self.tokens = count or 1, tokens or 1
        self.scale = 1 / self.count * loss_scale

        # This process's sums so far.
        self.loss: Tensor | float = 0.0
        self.aux_loss: Tensor | float = 0.0
        self.others: dict[str, Tensor] = {}

    def __call__(self, scores: Scores, batch: Batch) -> Tensor:
        loss = batch.targets.new_zeros((), dtype=torch.float32)
        if len(batch.targets):
            loss, others = checked_sums(self._objective, self._objective.loss(scores, batch))
            for name, value in others.items():
                self.others[name] = self.others.get(name, 0.0) + torch.as_tensor(value).detach().float()
        if not loss.requires_grad:  # the other processes wait for this one's gradients, so it owes zeros
            loss = loss + 0 * scores.cross_entropy

        self.loss += loss.detach()
        return loss * self.scale

    def auxiliary(self, total: Tensor) -> Tensor:
        self.aux_loss += total.detach()
        return total * (1 / self.tokens * self._loss_scale)
