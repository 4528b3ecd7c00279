"""A model that is not built yet: its shape, and where each of its weights will come from."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from samestep.config import Recipe
from samestep.model.adapter_files import SavedAdapter, file_keys
from samestep.model.anatomy import blocks_of, stored_tensors
from samestep.model.behaviour import Behaviour, observe
from samestep.model.meta import build_meta
from samestep.model.pretrained import Pretrained
from samestep.model.quantized import Packing
from samestep.model.remote_code import RemoteCode
from samestep.model.scratch import Scratch, drawing
from samestep.model.stand_in import with_short_windows
from samestep.model.token_rows import ROWS, vocabulary_tensors, with_added_rows
from samestep.model.transformers_internals import is_adapter, without_adapters
from samestep.model.tuning import Additions, apply_tuning, extend_tuning, initial_adapter, packings_of


class ModelSpec:
    """Lets each process make just its own share of the model."""

    def __init__(
        self,
        recipe: Recipe,
        config: PreTrainedConfig,
        pretrained: Pretrained | None,
        *,
        code: RemoteCode | None = None,
        additions: Additions | None = None,
        adapter: SavedAdapter | None = None,
    ) -> None:
        self.recipe = recipe
        self.config = config
        self.pretrained = pretrained
        self.code = code or (pretrained.code if pretrained and pretrained.trust_remote_code else None)
        self.additions = additions or Additions.of(recipe.tuning)
        self.adapter = adapter

    def changed(self, **parts: Any) -> "ModelSpec":
        """With other values for some of the constructor's arguments."""
        names = "recipe", "config", "pretrained", "code", "additions", "adapter"
        return ModelSpec(**{name: getattr(self, name) for name in names} | parts)

    @property
    def code_fingerprint(self) -> str | None:
        """Of the model's own code, if that is what runs."""
        return self.code.fingerprint if self.code else None

    @cached_property
    def meta_model(self) -> PreTrainedModel:
        """A meta model to look at, never to change."""
        return self.build()

    @cached_property
    def behaviour(self) -> Behaviour:
        config = with_short_windows(self.config, self.recipe.longest_seq_len)
        return observe(self._tuned(build_meta(config, self.code)), self.recipe)

    @property
    def unpacks(self) -> bool:
        """Whether each example of a packed row has to run by itself."""
        return self.recipe.data.packed and not self.behaviour.isolates

    def build_stock(self) -> PreTrainedModel:
        """A new stock model with real buffers, whose parameters have a shape but no memory."""
        with drawing(self.recipe.seed, "buffers"):  # a constructor may draw some
            return build_meta(self.config, self.code)

    def build(self) -> PreTrainedModel:
        """A new meta model with any adapters, in which only what trains requires a gradient."""
        model = self._tuned(self.build_stock())
        extend_tuning(model, self.additions)  # not in the stand-in, whose large weights must stay hollow
        # Frozen, so that no weight decay moves them and no layout awaits them.
        for name in self.behaviour.idle:
            model.get_parameter(name).requires_grad_(False)
        return model

    @cached_property
    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(p.shape) for name, p in self.meta_model.named_parameters() if p.requires_grad}

    @cached_property
    def packings(self) -> dict[str, Packing]:
        """Of the stock weights that are held quantized."""
        kind = self.recipe.tuning.quantize
        return packings_of(self.build_stock(), kind) if kind else {}

    def dropped(self) -> list[str]:
        """What `model.config` takes out of a pretrained model: a range of blocks, and other tensors."""
        if not (self.pretrained and self.recipe.model.config):
            return []
        published, kept = build_meta(self.pretrained.config(), self.code), self.build_stock()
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
        tokens = self.additions.trained_tokens
        if is_adapter(name):
            fresh = initial_adapter(name, self.meta_model.get_parameter(name).shape, self.recipe.seed)
        elif name.endswith(f".{ROWS}"):
            fresh = self.initial(f"{name.removesuffix(ROWS)}weight")[list(tokens)]
        else:
            tensor = self._stock_weights(without_adapters(name))
            return tensor.float() if tensor.is_floating_point() else tensor
        return self.adapter.over(fresh, name, self._file_keys[name], tokens) if self.adapter else fresh

    def stored_buffers(self) -> dict[str, Tensor]:
        """The buffers that belong in the model's file. Training does not change them."""
        stored = self.meta_model.state_dict().keys()
        return {name: self.initial(name) for name, _ in self.meta_model.named_buffers() if name in stored}

    def _tuned(self, meta_model: PreTrainedModel) -> PreTrainedModel:
        with torch.random.fork_rng(devices=[]):
            apply_tuning(meta_model, self.recipe.tuning, self.additions)
        return meta_model

    @cached_property
    def _stock_weights(self) -> Callable[[str], Tensor]:
        if not self.pretrained:
            return Scratch(self.build_stock(), self.recipe.model.init, self.recipe.seed).read
        if not (added := self.additions.added_tokens):
            readers = self.pretrained.readers(self.build_stock())
            return lambda name: readers[name]()

        config, size = copy.deepcopy(self.config), self.config.get_text_config().vocab_size
        config.get_text_config().vocab_size = self.pretrained.config().get_text_config().vocab_size
        published = build_meta(config, self.code)
        readers, tables = self.pretrained.readers(published), vocabulary_tensors(published)
        return lambda name: (
            with_added_rows(readers[name]().float(), size, added) if name in tables else readers[name]()
        )

    @cached_property
    def _file_keys(self) -> dict[str, str]:
        return {name: key for key, name in file_keys(self.meta_model).items()}
