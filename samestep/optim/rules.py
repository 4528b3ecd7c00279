"""The update rule of a run: the recipe's, or the caller's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from samestep.config.training import Optim
from samestep.model.building import Compute
from samestep.model.spec import ModelSpec
from samestep.optim.adamw import adamw
from samestep.optim.groups import Group, parameter_groups
from samestep.optim.muon import Muon, Sharing
from samestep.optim.optimizer import Optimizer, OptimizerFactory, Piece
from samestep.optim.trial import Reach, try_optimizer


@dataclass(frozen=True)
class UpdateRule:
    name: str
    groups: list[Group]
    own: OptimizerFactory | None = None  # the caller's
    reach: Reach = "element"  # Muon gathers its matrices itself
    counters: frozenset[str] = frozenset({"step"})
    settings: dict[str, Any] = field(default_factory=dict)  # of the caller's

    def moments(self, meta_model: PreTrainedModel) -> int:
        """The numbers in the optimizer's state."""
        sizes = (g.moments * meta_model.get_parameter(name).numel() for g in self.groups for name in g.names)
        return round(sum(sizes))

    def build(
        self, spec: ModelSpec, compute: Compute, pieces: Sequence[Piece], sharing: Sharing
    ) -> Optimizer:
        """Call it once the pieces have their values: some optimizers copy them."""
        factory = self.own or _BUILT_IN[self.name](spec, compute, self.groups, pieces, sharing)
        return Optimizer(factory, self.groups, pieces, self.counters, spec.recipe.seed)


def choose_rule(
    meta_model: PreTrainedModel, optim: Optim, own: OptimizerFactory | None, device: torch.device
) -> UpdateRule:
    groups = parameter_groups(meta_model, optim, muon=own is None and optim.name == "muon")
    if own is None:
        return UpdateRule(optim.name, groups)

    ranks = {name: parameter.ndim for name, parameter in meta_model.named_parameters()}
    found = try_optimizer(own, groups, ranks, device)
    name, settings = type(found.optimizer).__name__, getattr(found.optimizer, "defaults", {})
    return UpdateRule(name, found.groups, own, found.reach, found.counters, settings)


def _adamw(spec: ModelSpec, compute: Compute, *_: object) -> OptimizerFactory:
    return adamw(spec.recipe.optim, compute)


def _muon(
    spec: ModelSpec, compute: Compute, groups: list[Group], pieces: Sequence[Piece], sharing: Sharing
) -> OptimizerFactory:
    held = [[p for p in pieces if p.name in group.names] if group.muon else None for group in groups]
    return partial(Muon, spec=spec, compute=compute, matrices=held, sharing=sharing)


_BUILT_IN: dict[str, Callable[..., OptimizerFactory]] = {"adamw": _adamw, "muon": _muon}
