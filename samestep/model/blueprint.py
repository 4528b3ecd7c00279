"""A model that is not built yet: its shape, and where each of its weights will come from."""

import copy
from collections.abc import Callable
from functools import cached_property

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from samestep.config import Recipe
from samestep.errors import InputError, first_line
from samestep.model.anatomy import blocks_of, stored_tensors
from samestep.model.pretrained import Pretrained
from samestep.model.scratch import Scratch
from samestep.model.tuning import apply_tuning, initial_adapter, is_adapter, stock_name


class Blueprint:
    """Lets each process make just its own share of the model."""

    def __init__(self, recipe: Recipe, config: PreTrainedConfig, pretrained: Pretrained | None) -> None:
        self.recipe = recipe
        self.config = config
        self.pretrained = pretrained
        self.outline = self.skeleton()  # to look at, never to change

    def stock_skeleton(self) -> PreTrainedModel:
        """A new stock model with real buffers, whose parameters have a shape but no memory."""
        return _stock_skeleton(self.config)

    def skeleton(self) -> PreTrainedModel:
        """A new skeleton with any adapters, in which only what trains requires a gradient."""
        model = self.stock_skeleton()
        with torch.random.fork_rng(devices=[]):
            apply_tuning(model, self.recipe.tuning)
        return model

    @cached_property
    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(p.shape) for name, p in self.outline.named_parameters() if p.requires_grad}

    def dropped(self) -> list[str]:
        """What `model.config` takes out of a pretrained model: a range of blocks, and other tensors."""
        if not (self.pretrained and self.recipe.model.config):
            return []
        published, kept = _stock_skeleton(self.pretrained.config()), self.stock_skeleton()
        place, blocks = blocks_of(published)
        gone = (
            [f"{place}.{index}" for index in range(len(kept.get_submodule(place)), len(blocks))]
            if blocks
            else []
        )

        held, in_gone = stored_tensors(kept), tuple(f"{block}." for block in gone)
        tensors = [
            name for name in stored_tensors(published) if name not in held and not name.startswith(in_gone)
        ]
        return [f"{gone[0]} to {gone[-1]}", *tensors] if len(gone) > 1 else gone + tensors

    def open_weights(self) -> None:
        """Download and check a pretrained model's weights now, rather than at their first use."""
        _ = self._stock_weights

    def initial(self, name: str) -> Tensor:
        """A tensor's value before any training: on the CPU, in fp32."""
        if is_adapter(name):
            return initial_adapter(name, self.outline.get_parameter(name).shape, self.recipe.seed)
        tensor = self._stock_weights(stock_name(name))
        return tensor.float() if tensor.is_floating_point() else tensor

    def stored_buffers(self) -> dict[str, Tensor]:
        """The buffers that belong in the model's file. Training does not change them."""
        stored = self.outline.state_dict().keys()
        return {name: self.initial(name) for name, _ in self.outline.named_buffers() if name in stored}

    @cached_property
    def _stock_weights(self) -> Callable[[str], Tensor]:
        if not self.pretrained:
            return Scratch(self.stock_skeleton(), self.recipe.model.init, self.recipe.seed).read
        readers = self.pretrained.readers(self.stock_skeleton())
        return lambda name: readers[name]()


def _stock_skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    try:
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    except (ValueError, TypeError, KeyError, AssertionError, ArithmeticError, RuntimeError) as error:
        kind = config.model_type
        raise InputError(f"model.config: no {kind} can be built from it: {first_line(error)}") from None
    model.tie_weights()
    return model


def fill(parameter: nn.Parameter, value: Tensor) -> None:
    """Give a skeleton's parameter its memory. It stays the same object, so tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
