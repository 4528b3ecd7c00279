"""Direct preference optimization (Rafailov et al., 2023), and IPO (Azar et al., 2023)."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from samestep.data.rows import IGNORE
from samestep.model.scores import Batch, Scores
from samestep.objectives.base import Objective, Sums

# Before the first update every margin is rounding, whose sign would differ from one layout to the next.
_TIE = 1e-3


@dataclass(frozen=True)
class Dpo(Objective):
    """A mean over the step's pairs. A row's examples are a chosen side, its rejected one, and so on."""

    beta: float
    variant: str = "sigmoid"
    label_smoothing: float = 0.0
    sft_weight: float = 0.0

    def loss(self, scores: Scores, batch: Batch) -> tuple[Tensor, Sums]:
        sums = self.sums(scores.logprobs, scores.reference_logprobs, batch)
        return sums.pop("loss"), sums

    def count(self, batch: Batch) -> Tensor:
        return _by_side((batch.targets != IGNORE).float(), batch)[0].count_nonzero()

    def sums(self, logprobs: Tensor, reference: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The loss and the metrics, each summed over the pairs."""
        tokens = _by_side((batch.targets != IGNORE).float(), batch)
        is_pair, tokens = tokens[0] > 0, tokens.clamp(min=1)
        ratios = _by_side(logprobs - reference, batch)
        margin = ratios[0] - ratios[1]

        if self.variant == "ipo":
            means = ratios / tokens
            loss = (means[0] - means[1] - 1 / (2 * self.beta)).square()
        else:
            right, wrong = logsigmoid(self.beta * margin), logsigmoid(-self.beta * margin)
            loss = -(1 - self.label_smoothing) * right - self.label_smoothing * wrong

        terms = {
            "loss": loss,
            "reward_accuracy": (margin > _TIE).float(),
            "reward_margin": self.beta * margin,
            "reward_chosen": self.beta * ratios[0],
            "reward_rejected": self.beta * ratios[1],
        }
        if self.sft_weight:
            terms["sft_loss"] = -_by_side(logprobs, batch)[0] / tokens[0]
            terms["loss"] = loss + self.sft_weight * terms["sft_loss"]
        return {name: (values * is_pair).sum() for name, values in terms.items()}


def _by_side(values: Tensor, batch: Batch) -> Tensor:
    """From [rows, seq_len] to each example's sum: [chosen and rejected, rows, pairs and then zeros]."""
    rows, length = values.shape
    examples = (batch.position_ids == 0).cumsum(1) - 1
    sums = values.new_zeros(rows, length + length % 2).scatter_add(1, examples, values)
    return sums.unflatten(1, (-1, 2)).movedim(2, 0)
