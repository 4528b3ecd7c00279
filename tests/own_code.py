"""A user's loss, optimizer and evaluations, and the same written as plain PyTorch."""

import torch

import samestep
from samestep.model.head import FullLogits


def focal(logprobs, logsumexp, trained):
    """Each row's mean, so that a row which only filled a gap would give NaN."""
    losses = -(1 - logprobs.exp()).square() * logprobs + 0.01 * logsumexp.square()
    return (losses * trained).sum(1) / trained.sum(1)


class Focal(samestep.Objective):
    def loss(self, scores, batch):
        rows = focal(scores.logprobs, scores.logsumexp, batch.targets != -100)
        sums = {"nll": -scores.logprobs.sum(), "positions": int(batch.position_ids.sum())}
        return rows.sum(), sums | {"full_logits": len(rows) * (type(scores._head) is FullLogits)}

    def count(self, batch):
        return len(batch.input_ids)


class Odd(torch.optim.Optimizer):
    """Element-wise, with every kind of state: made late, nested, of other types, and for a whole group."""

    def __init__(self, groups, beta=0.8):
        super().__init__(groups, {"beta": beta})
        self.warmth = 0.0

    @torch.no_grad()
    def step(self):
        self.warmth += (1 - self.warmth) / 2
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(weight=weight.clone(), n=0, decay=torch.ones(1), kind="odd")
                    state["past"] = [torch.zeros_like(weight), {"squares": torch.zeros_like(weight).double()}]
                mean, squares = state["past"][0], state["past"][1]["squares"]
                state["n"] += 1
                state["decay"] *= group["beta"]
                mean.lerp_(weight.grad, 1 - group["beta"])
                squares += weight.grad.square()

                direction = mean / (1 - state["decay"]) / ((squares / state["n"]).sqrt().float() + 1e-4)
                pull = group["weight_decay"] * (weight - state["weight"]) / group["calls"]
                weight.data = weight.data - group["lr"] * self.warmth * (direction + pull)


PROBE = torch.arange(60, 105).view(5, 9)
EVALS = {
    "probe": lambda scorer: scorer.logprobs(PROBE).mean(),
    "reply": lambda scorer: sum(scorer.tokenizer.encode(scorer.generate("the", max_new_tokens=2))),
}
CODE = {"objective": Focal(), "optimizer": Odd, "evals": EVALS}


def plain_focal(model, rows):
    ids, targets = (torch.tensor([getattr(row, key) for row in rows]) for key in ("input_ids", "targets"))
    logits = model(ids).logits
    logprobs = logits.log_softmax(-1).gather(2, targets[..., None])[..., 0]
    return focal(logprobs, logits.logsumexp(-1), targets != -100).mean()
