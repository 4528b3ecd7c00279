"""Estimating a device's memory, and choosing a micro-batch that fits it."""

import os
import resource
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import nn

from samestep.model.anatomy import LINEAR, blocks_of, count_parameters, count_trained
from samestep.model.head import chunk_tokens
from samestep.model.tuning import is_adapter
from samestep.optim.groups import count_moments, parameter_groups
from samestep.optim.muon import scratch_bytes
from samestep.parallel.shares import device_shares
from samestep.parallel.split import Split, split_step
from samestep.training.job import Job

GIB = 1 << 30
USABLE_SHARE = 0.8  # leaves room for the estimate's error
# Beyond this many tokens a micro-batch is no faster, only larger.
ENOUGH_TOKENS = {"cpu": 1024, "mps": 8192, "cuda": 65536}
# Python and its libraries on a CPU; the driver's context and the libraries' workspaces on a GPU.
RUNTIME_BYTES = {"cpu": GIB // 2, "mps": GIB // 2, "cuda": GIB}

_SCALED_LOGITS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest device, at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    runtime: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.runtime


def estimate(job: Job, split: Split) -> Memory:
    outline, launch = job.blueprint.outline, job.launch
    shares = device_shares(job.recipe, launch, split, outline, job.frozen_dtype.itemsize)

    trained, moments = count_trained(outline), count_moments(outline, job.recipe.optim)
    frozen = count_parameters(outline) - trained

    weights = trained * shares.weights + frozen * shares.frozen + shares.gathered
    if shares.casts_weights:
        weights += trained * shares.weights / 2

    tokens = split.rows * job.recipe.data.seq_len
    activations = tokens * _block_bytes_per_token(job) * shares.activations + _head_bytes(job, tokens)
    activations = max(activations, _update_bytes(job))  # they are gone by the update
    parts = weights, trained * shares.gradients, moments * shares.moment, activations
    return Memory(*map(round, parts), RUNTIME_BYTES[launch.device_type])  # type: ignore[call-arg]


def fitting_split(job: Job, capacity: int) -> Split:
    """The recipe's micro-batch size or, for `auto`, the largest useful one that fits; else one row."""
    recipe, launch = job.recipe, job.launch
    if recipe.train.micro_batch_size != "auto":
        return split_step(recipe, launch, recipe.train.micro_batch_size)

    split = split_step(recipe, launch, max(ENOUGH_TOKENS[launch.device_type] // recipe.data.seq_len, 1))
    while split.rows > 1 and estimate(job, split).total > USABLE_SHARE * capacity:
        split = split_step(recipe, launch, split.rows - 1)
    return split


def capacity_of(device: torch.device) -> int:
    """All the memory that this process may count on. What is free would differ from one start to the next."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()

    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _block_bytes_per_token(job: Job) -> float:
    outline, blocks = job.blueprint.outline, blocks_of(job.blueprint.outline)[1]
    width, size = outline.get_input_embeddings().embedding_dim, job.launch.dtype.itemsize
    experts = getattr(outline.config, "num_experts_per_tok", 1) or 1

    # The residual stream is fp32 at both norms, whatever the precision.
    kept = [_kept_numbers(block, experts) * size + 2 * width * (4 - size) for block in blocks] or [0]
    if job.recipe.train.activation_checkpointing:
        return len(kept) * width * 4 + 1.5 * max(kept)
    return sum(kept) + 0.5 * max(kept)  # the backward pass adds the gradients of one block


def _kept_numbers(block: nn.Module, experts: int) -> int:
    """For each token. About every matrix's input and output are kept, and a gate's activation besides."""
    kept = 0
    for name, layer in block.named_modules():
        if isinstance(layer, LINEAR) and not is_adapter(f"{name}."):
            kept += sum(layer.weight.shape) + (max(layer.weight.shape) if "gate_proj" in name else 0)
    return kept + experts * sum(sum(p.shape[1:]) for p in block.parameters() if p.ndim == 3)


def _update_bytes(job: Job) -> int:
    outline = job.blueprint.outline
    names = [
        name for group in parameter_groups(outline, job.recipe.optim) if group.muon for name in group.names
    ]
    return scratch_bytes([outline.get_parameter(name).numel() for name in names])


def _head_bytes(job: Job, tokens: int) -> float:
    head, launch = job.blueprint.outline.get_output_embeddings().weight, job.launch
    vocabulary = len(head)
    gradient = head.numel() * 4 * head.requires_grad  # formed beside the one that has been accumulated

    if any(getattr(job.blueprint.config, key, None) for key in _SCALED_LOGITS):
        return gradient + tokens * vocabulary * 16
    lean = job.compiled or (launch.device_type == "cpu" and launch.precision == "fp32")
    logits = min(tokens, chunk_tokens(launch.device_type, vocabulary)) * vocabulary
    return gradient + logits * (4 if lean else 18)
