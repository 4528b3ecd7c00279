"""Which rule updates which parameter."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from samestep.config.training import Optim
from samestep.errors import InputError
from samestep.model.anatomy import LINEAR, blocks_of, owner_of

ADAM_STATE = ("exp_avg", "exp_avg_sq")
MUON_STATE = ("momentum",)


@dataclass(frozen=True)
class Group:
    names: tuple[str, ...]
    peak_lr: float
    weight_decay: float
    muon: bool = False

    @property
    def state_keys(self) -> tuple[str, ...]:
        return MUON_STATE if self.muon else ADAM_STATE


def parameter_groups(meta_model: PreTrainedModel, optim: Optim) -> list[Group]:
    """Decided on the unsharded model's shapes, so that every layout groups alike."""
    trained = {
        name: parameter for name, parameter in meta_model.named_parameters() if parameter.requires_grad
    }
    hidden = _hidden_matrices(meta_model, list(trained)) if optim.name == "muon" else {}

    rest = [name for name in trained if name not in hidden]
    groups = [
        Group(tuple(name for name in rest if trained[name].ndim >= 2), optim.lr, optim.weight_decay),
        Group(tuple(name for name in rest if trained[name].ndim < 2), optim.lr, 0.0),
        Group(tuple(hidden), optim.muon.lr, optim.muon.weight_decay, muon=True),
    ]
    return [group for group in groups if group.names]


def count_moments(meta_model: PreTrainedModel, optim: Optim) -> int:
    """The numbers in the optimizer's state."""
    return sum(
        meta_model.get_parameter(name).numel() * len(group.state_keys)
        for group in parameter_groups(meta_model, optim)
        for name in group.names
    )


def _hidden_matrices(meta_model: PreTrainedModel, names: list[str]) -> dict[str, None]:
    prefix = f"{blocks_of(meta_model)[0]}."
    found = dict.fromkeys(
        name
        for name in names
        if name.startswith(prefix)
        and name.endswith(".weight")
        and isinstance(owner_of(meta_model, name), LINEAR)
    )
    if not found:
        raise InputError("optim.name: muon updates the blocks' matrices, and none of them trains. Use adamw.")
    return found
