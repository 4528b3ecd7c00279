"""An optimizer from PyPI: Lion. It is element-wise, so it runs under every layout and resumes on any other.

pip install lion-pytorch
python examples/optimizer.py [key=value ...]
"""

import sys

import torch
from lion_pytorch import Lion

import samestep


def lion(groups: list[dict]) -> torch.optim.Optimizer:
    # Each group has its `params`, and the recipe's `lr` and `weight_decay` for them.
    return Lion(groups, betas=(0.9, 0.99))


if __name__ == "__main__":
    # Lion's updates are larger than Adam's, so it takes a lower rate and more decay.
    overrides = ["run_dir=runs/lion", "optim.lr=5e-4", "optim.weight_decay=0.5", *sys.argv[1:]]
    samestep.Trainer("quickstart", overrides, optimizer=lion).fit()
