"""Which parameters share an update rule, a rate and a decay."""

import re
from dataclasses import dataclass, replace

from torch import nn
from transformers import PreTrainedModel

from samestep.config.training import GroupRule, Optim
from samestep.errors import InputError
from samestep.model.anatomy import LINEAR, blocks_of, expert_stacks, owner_of


@dataclass(frozen=True)
class Group:
    label: str
    lr: float  # at its peak
    weight_decay: float
    ndim: int = 2  # at least
    muon: bool = False
    moments: float = 2  # the numbers of the optimizer's state, for each of its own
    names: tuple[str, ...] = ()


def parameter_groups(meta_model: PreTrainedModel, optim: Optim, *, muon: bool) -> list[Group]:
    """Decided on the unsharded model, so that every layout groups alike. The usual groups come first."""
    trained = {name: p for name, p in meta_model.named_parameters() if p.requires_grad}
    hidden = _hidden_matrices(meta_model, list(trained)) if muon else set()
    if muon and optim.muon.experts:
        hidden |= set(fused_experts(meta_model))
    usual = [
        Group("matrices", optim.lr, optim.weight_decay),
        Group("vectors", optim.lr, 0.0, ndim=1),
        Group("muon", optim.muon.lr, optim.muon.weight_decay, muon=True, moments=1),
    ]

    members: dict[Group, list[str]] = {group: [] for group in usual}
    factors = _width_factors(meta_model, optim.base_width, list(trained)) if optim.base_width else {}
    deciding = {name: _first_match(optim.groups, name) for name in trained}
    for name, parameter in trained.items():
        group = usual[2 if name in hidden else int(parameter.ndim < 2)]
        if rule := deciding[name]:
            changes = rule.model_dump(exclude={"match"}, exclude_none=True)
            group = replace(group, label=f"{group.label} that match {rule.match}", **changes)
        if name in factors and not group.muon:  # the size of Muon's update already suits any width
            lr, decay = group.lr * factors[name], group.weight_decay / factors[name]
            group = replace(group, label=f"{group.label}, scaled for the width", lr=lr, weight_decay=decay)
        members.setdefault(group, []).append(name)

    for rule in optim.groups:
        if not any(found is rule for found in deciding.values()):
            raise InputError(f"optim.groups: {rule.match!r} {_why_idle(rule, meta_model, list(trained))}.")
    return [replace(group, names=tuple(names)) for group, names in members.items() if names]


def fused_experts(meta_model: PreTrainedModel) -> list[str]:
    """Those that train."""
    return [name for name in expert_stacks(meta_model) if meta_model.get_parameter(name).requires_grad]


def _width_factors(meta_model: PreTrainedModel, base_width: int, trained: list[str]) -> dict[str, float]:
    """Adam moves each number by about its rate, and so a matrix's output by that times its inputs' count."""
    embedding, head = meta_model.get_input_embeddings().weight, meta_model.get_output_embeddings().weight
    if not head.requires_grad:
        raise InputError("optim.base_width: is for runs that train the whole model. Set it to null.")
    if head is embedding:
        raise InputError(
            "optim.base_width: the head's rate must fall with the width and the embedding's must not, but "
            "they are one tensor. Set model.config.tie_word_embeddings=false."
        )

    weights = [name for name in trained if name.endswith(".weight")]
    matrices = [name for name in weights if meta_model.get_parameter(name).ndim == 2]
    multiplied = [name for name in matrices if not isinstance(owner_of(meta_model, name), nn.Embedding)]
    factor = base_width / getattr(meta_model.config.get_text_config(), "hidden_size", head.shape[1])
    return dict.fromkeys(multiplied + fused_experts(meta_model), factor)


def _first_match(rules: list[GroupRule], name: str) -> GroupRule | None:
    return next((rule for rule in rules if re.search(rule.match, name)), None)


def _why_idle(rule: GroupRule, meta_model: PreTrainedModel, trained: list[str]) -> str:
    if any(re.search(rule.match, name) for name in trained):
        return "matches only what an earlier entry has taken. Put it first"
    for name, parameter in meta_model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad and re.search(rule.match, name):
            first = next(other for other in trained if meta_model.get_parameter(other) is parameter)
            return f"matches only {name}, which is tied to {first}. Match that name"
    return f"matches no parameter that trains. Their names are like {', '.join(trained[:3])}"


def _hidden_matrices(meta_model: PreTrainedModel, names: list[str]) -> set[str]:
    prefix = f"{blocks_of(meta_model)[0]}."
    weights = [name for name in names if name.startswith(prefix) and name.endswith(".weight")]
    if not (found := {name for name in weights if isinstance(owner_of(meta_model, name), LINEAR)}):
        raise InputError("optim.name: muon updates the blocks' matrices, and none of them trains. Use adamw.")
    return found
