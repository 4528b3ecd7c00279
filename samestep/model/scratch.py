"""Initial weights that depend on the seed and a module's name, drawn on the CPU a module at a time."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from samestep.config.training import Init
from samestep.errors import InputError
from samestep.model.anatomy import blocks_of, is_output_projection, owner_of
from samestep.model.custom import is_custom
from samestep.model.meta import as_constructed, constructed_whole, initialises_itself
from samestep.model.seeds import seed_for
from samestep.model.transformers_internals import apply_init_rules


@contextmanager
def drawing(seed: int, name: str) -> Iterator[None]:
    """Seed the CPU's generator for one module, and put its state back afterwards."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed_for(seed, name))
        yield


class Scratch:
    """Draws a whole block together, since an architecture's rules for a layer can depend on its parent.

    A class that sets weights in its constructor can only be built whole.
    """

    def __init__(self, meta_model: PreTrainedModel, init: Init, seed: int) -> None:
        self._meta_model = meta_model
        self._init = init
        self._seed = seed
        self._blocks_name, self._blocks = blocks_of(meta_model)
        self._whole = is_custom(meta_model) and initialises_itself(meta_model)
        self._drawn: dict[str, Tensor] = {}
        self._constructed: dict[str, Tensor] = {}
        self._models = {
            f"{name}." if name else "": module
            for name, module in meta_model.named_modules()
            if isinstance(module, PreTrainedModel)
        }

    def read(self, name: str) -> Tensor:
        if name not in self._drawn:
            self._drawn = self._construct() if self._whole else self._draw(self._unit_of(name))
        return self._drawn.pop(name)

    def _unit_of(self, name: str) -> str:
        if name.startswith(prefix := f"{self._blocks_name}."):
            return prefix + name.removeprefix(prefix).partition(".")[0]
        towers = (model for model in self._models if name.startswith(model) and not prefix.startswith(model))
        return next(towers, name).rpartition(".")[0]

    def _construct(self) -> dict[str, Tensor]:
        with drawing(self._seed, ""):
            drawn = constructed_whole(self._meta_model)
            for name, _ in self._meta_model.named_parameters():
                self._adjust(name, drawn[name])
                self._require_set(name, drawn[name])
        return drawn

    def _draw(self, unit_name: str) -> dict[str, Tensor]:
        unit = copy.deepcopy(self._meta_model.get_submodule(unit_name))
        for module in unit.modules():
            for name, blank in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.full(blank.shape, math.nan)))

        with drawing(self._seed, unit_name), self._in_place(unit_name, unit):
            _initialise(unit, self._model_around(unit_name))
            # As in the stock model, the rules for each module around it come later, and so prevail.
            place = unit_name
            while place:
                place = place.rpartition(".")[0]
                apply_init_rules(self._model_around(f"{place}."), self._meta_model.get_submodule(place))

            drawn = unit.state_dict(prefix=f"{unit_name}." if unit_name else "")
            for name, tensor in drawn.items():
                self._adjust(name, tensor)
                if tensor.isnan().any():  # the stock model keeps what its constructor gave it
                    tensor.copy_(tensor.where(~tensor.isnan(), self._as_constructed(name)))
                self._require_set(name, tensor)
        return drawn

    def _model_around(self, name: str) -> PreTrainedModel:
        return [model for place, model in self._models.items() if name.startswith(place)][-1]

    def _require_set(self, name: str, tensor: Tensor) -> None:
        if tensor.isnan().any():
            raise InputError(
                f"model.arch: {self._meta_model.config.model_type} has no rule to initialise {name}. "
                "Build the model with Transformers, save it, and name that as model.pretrained."
            )

    @contextmanager
    def _in_place(self, name: str, unit: nn.Module) -> Iterator[None]:
        """Some rules, such as xLSTM's, look a layer up in the model."""
        parent, own_name = owner_of(self._meta_model, name), name.rpartition(".")[2]
        blank = self._meta_model.get_submodule(name)
        if name:
            parent.add_module(own_name, unit)
        try:
            yield
        finally:
            if name:
                parent.add_module(own_name, blank)

    def _as_constructed(self, name: str) -> Tensor:
        if name not in self._constructed:
            kind, own_name = type(owner_of(self._meta_model, name)), name.rpartition(".")[2]
            with drawing(self._seed, f"{kind.__name__}.{own_name}"):
                self._constructed |= as_constructed(self._meta_model, kind, own_name)
        return self._constructed.get(name, torch.tensor(math.nan))

    def _adjust(self, name: str, tensor: Tensor) -> None:
        init, config = self._init, self._meta_model.config
        in_block = tensor.ndim >= 2 and name.startswith(f"{self._blocks_name}.")

        if in_block and is_output_projection(name):
            if init.zero_output_projections:
                tensor.zero_()
            elif config.model_type == "gpt2":  # stated here, so that no version of Transformers can skip it
                tensor.normal_(std=config.initializer_range / math.sqrt(2 * len(self._blocks)))
        elif in_block and init.matrix_std:
            tensor.normal_(std=init.matrix_std)
        elif init.embedding_std and isinstance(owner_of(self._meta_model, name), nn.Embedding):
            tensor.normal_(std=init.embedding_std)


def _initialise(module: nn.Module, model: PreTrainedModel) -> None:
    """As Transformers does: children first, and by the rules of the nearest model around them."""
    model = module if isinstance(module, PreTrainedModel) else model
    for child in module.children():
        _initialise(child, model)

    apply_init_rules(model, module)
    left_out = any(tensor.isnan().any() for tensor in module.parameters(recurse=False))
    if left_out and callable(reset := getattr(module, "reset_parameters", None)):
        reset()
