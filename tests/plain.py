"""A plain PyTorch loop over a stock model: what samestep's steps are compared with."""

import math

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from samestep import export, inspect, load_recipe, train


def initial_model(recipe, folder):
    """The run's first weights, as stock Transformers loads them."""
    train(recipe, {"run_dir": folder / "step0", "train.stop_at_step": 0})
    return AutoModelForCausalLM.from_pretrained(export(folder / "step0", folder / "initial")).train()


def examples_of(row):
    """Each example of a packed row alone, as inputs and targets."""
    starts = [index for index, position in enumerate(row.position_ids) if position == 0]
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        yield torch.tensor(row.input_ids[start:end]), torch.tensor(row.targets[start:end])


def plain_steps(model, recipe):
    """Train `model` in place, and return the loss, gradient norm and rate of each step."""
    recipe = load_recipe(recipe)
    optim, count, steps = recipe.optim, recipe.rows_per_step, recipe.train.steps
    rows = list(inspect(recipe, rows=count * steps))

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": optim.weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=optim.betas, eps=optim.eps)
    floor = recipe.schedule.min_lr_ratio

    found = {"loss": [], "grad_norm": [], "lr": []}
    for step in range(steps):
        examples = [
            example for row in rows[step * count : (step + 1) * count] for example in examples_of(row)
        ]
        logits = torch.cat([model(inputs[None]).logits[0] for inputs, _ in examples])
        loss = functional.cross_entropy(logits, torch.cat([targets for _, targets in examples]))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, optim.clip)

        lr = optim.lr * (floor + (1 - floor) * (1 + math.cos(math.pi * step / steps)) / 2)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        for key, value in zip(found, (loss.item(), norm.item(), lr), strict=True):
            found[key].append(value)
    return found
