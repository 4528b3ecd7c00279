"""Finding a model's layers of experts, and counting the tokens that each expert gets.

A hook inside the block only keeps the router's choices, so a compiled block has one graph for its forward
pass and its recomputation. They are counted when the block returns, outside that graph.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.model.anatomy import blocks_of, owner_of
from samestep.model.inputs import Inputs
from samestep.model.transformers_internals import is_adapter

# It is added to the scores only to choose, and so has no gradient.
_BIAS_NAME = re.compile(r"(correction|expert|balancing)_bias(es)?$")
# These routers keep their choices to themselves, and return the logits, last, whose top k those are.
_RETURN_LOGITS = ("Llama4Router", "JetMoeTopKGating")


@dataclass(eq=False)
class ExpertLayer:
    label: str  # its block's number, and its own name if the block has several
    block: nn.Module
    witness: nn.Module  # takes or returns each token's experts: the experts themselves, or else the router
    experts: int
    bias: str | None  # the name of its routing bias in the model
    choices: Tensor | None = field(default=None, repr=False)  # [tokens, k], from the call in progress

    def keep_choices(self, witness: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if type(witness).__name__ in _RETURN_LOGITS:
            self.choices = output[-1].detach().topk(witness.top_k).indices
            return
        for value in (*(output if isinstance(output, tuple) else [output]), *args, *kwargs.values()):
            if isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32) and value.ndim > 1:
                self.choices = value
                return


def expert_layers(model: nn.Module) -> list[ExpertLayer]:
    """Those in the model's blocks whose routing can be read."""
    place, blocks = blocks_of(model)
    layers = []
    for number, block in enumerate(blocks):
        found = [(name, *seen) for name, part in block.named_modules() if (seen := _witness_in(part))]
        for name, witness, experts in found:
            biases = _biases_in(block.get_submodule(name), f"{place}.{number}.{name}".rstrip("."))
            # With a longer bias, a token may also skip the layer, which the experts cannot tell.
            if [bias.numel() for bias in biases.values()] in ([], [experts]):
                label = f"{number}/{name}" if len(found) > 1 else str(number)
                layers.append(ExpertLayer(label, block, witness, experts, next(iter(biases), None)))
    return layers


def _witness_in(module: nn.Module) -> tuple[nn.Module, int] | None:
    """The child that shows this module's routing, if it routes, and the number of experts."""
    for child in module.children():
        if type(experts := getattr(child, "num_experts", None)) is int:
            arguments = list(inspect.signature(child.forward).parameters)
            if len(arguments) > 2 and arguments[1].endswith(("_index", "_indices")):
                return child, experts

    for child in module.children():
        matrices = [p for name, p in child.named_parameters() if p.ndim > 1 and not is_adapter(name)]
        if type(getattr(child, "top_k", None)) is int and len(matrices) == 1:
            return child, len(matrices[0])
    return None


def _biases_in(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    stored = module.state_dict(prefix=f"{prefix}.", keep_vars=True)
    return {name: t for name, t in stored.items() if _BIAS_NAME.search(name) and not t.requires_grad}


class Routing:
    """Watches the expert layers of a model that trains. For any other model it does nothing."""

    def __init__(self, model: nn.Module, initial: Callable[[str], Tensor], device: torch.device) -> None:
        """`initial` gives a tensor's value before any training."""
        self.layers = expert_layers(model)
        self._owners = {layer.bias: owner_of(model, layer.bias) for layer in self.layers if layer.bias}
        self._real: Tensor | None = None  # [tokens]: 1 for those of the call in progress that count

        # One more column takes any choice that is no expert.
        width = max((layer.experts for layer in self.layers), default=0) + 1
        self._counts = torch.zeros(len(self.layers), width, dtype=torch.int32, device=device)
        for number, layer in enumerate(self.layers):
            layer.witness.register_forward_hook(layer.keep_choices, with_kwargs=True)
            layer.block.register_forward_hook(partial(self._count, number))

        # Some are frozen parameters, which a layout would shard and round.
        for name, owner in self._owners.items():
            delattr(owner, own_name := name.rpartition(".")[2])
            owner.register_buffer(own_name, initial(name).to(device, copy=True))

    @property
    def biases(self) -> dict[str, Tensor]:
        """The model's own tensors, whole and in fp32 on every process."""
        return {name: owner.get_buffer(name.rpartition(".")[2]) for name, owner in self._owners.items()}

    @contextmanager
    def counting(self, batch: Inputs) -> Iterator[None]:
        """Around a forward pass. A recomputation comes later, and its choices are dropped."""
        for layer in self.layers:
            layer.choices = None
        self._real = batch.real().flatten().int() if self.layers else None
        try:
            yield
        finally:
            self._real = None

    def reset(self) -> None:
        self._counts.zero_()

    def counts(self) -> Tensor:
        """This process's tokens since the `reset`: [layers, the most experts], on the CPU."""
        return self._counts[:, :-1].cpu()

    def _count(self, number: int, *_: object) -> None:
        layer, real = self.layers[number], self._real
        choices, layer.choices = layer.choices, None
        if real is not None and choices is not None and choices.shape[:-1].numel() == len(real):
            choices = choices.flatten(0, -2)
            columns = choices.where((choices >= 0) & (choices < layer.experts), self._counts.shape[1] - 1)
            self._counts[number].index_add_(0, columns.flatten(), real[:, None].expand_as(choices).flatten())
