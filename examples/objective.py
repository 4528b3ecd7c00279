"""A loss of one's own: the focal loss, which weighs down the tokens that the model already predicts well.

python examples/objective.py [key=value ...]
accelerate launch --config_file accelerate_configs/cpu_fsdp.yaml examples/objective.py
"""

import sys

import torch

import samestep


class Focal(samestep.Objective):
    def __init__(self, gamma: float) -> None:
        self.gamma = gamma

    def loss(self, scores: samestep.Scores, batch: samestep.Batch) -> tuple[torch.Tensor, dict]:
        # [rows, seq_len], and 0 where nothing is trained. Return sums: samestep divides them.
        logprobs = scores.logprobs
        weights = (1 - logprobs.exp()) ** self.gamma
        return -(weights * logprobs).sum(), {"cross_entropy": -logprobs.sum()}


def phrase_logprob(scorer: samestep.EvalScorer) -> float:
    ids = scorer.tokenizer("return the value", return_tensors="pt").input_ids
    return scorer.logprobs(ids).mean().item()


if __name__ == "__main__":
    overrides = ["run_dir=runs/focal", *sys.argv[1:]]
    evals = {"phrase_logprob": phrase_logprob}
    samestep.Trainer("quickstart", overrides, objective=Focal(gamma=2.0), evals=evals).fit()
