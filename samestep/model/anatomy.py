"""Finding the parts of a Transformers model, whatever its architecture calls them."""

from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

LINEAR = (nn.Linear, Conv1D)

# The last layer of an attention or MLP branch, which writes to the residual stream.
_OUTPUT_PROJECTIONS = {"c_proj", "o_proj", "out_proj", "down_proj", "dense", "dense_4h_to_h", "fc2", "fc_out"}
# The first that a config has counts.
_AUX_WEIGHT_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight", "z_loss_coefficient")


def blocks_of(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of transformer blocks and its name; an empty one if the model has none."""
    lists: list[Any] = [(name, module) for name, module in model.named_modules() if _is_list(module)]
    return max(lists, key=lambda found: count_parameters(found[1]), default=("", nn.ModuleList()))


def _is_list(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential):  # of like modules, and not the layers of an MLP
        return len({type(child) for child in module}) == 1
    return isinstance(module, nn.ModuleList)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def count_trained(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def stored_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """What a model's file holds: parameters, tied ones under their first name, and persistent buffers."""
    persistent = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return dict(model.named_parameters()) | buffers


def owner_of(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def is_output_projection(name: str) -> bool:
    """Of a layer's weight, or of a tensor that stacks that matrix for all experts."""
    *_, layer, kind = "", *name.split(".")
    return (layer if kind == "weight" else kind) in _OUTPUT_PROJECTIONS


def context_of(config: PreTrainedConfig) -> int | None:
    """The most positions the model accepts, if it has a limit."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def expert_stacks(model: nn.Module) -> list[str]:
    """The parameters that stack a matrix for each expert. A convolution has three dimensions too."""
    stacks = [name for name, parameter in model.named_parameters() if parameter.ndim == 3]
    return [name for name in stacks if "Experts" in type(owner_of(model, name)).__name__]


def mix_in(module: nn.Module, mixin: type) -> None:
    """Put a class's methods before the module's own. Its parameters keep their names."""
    if not isinstance(module, mixin):
        kind: type = type(module)
        module.__class__ = _mixed(mixin, kind)


@cache
def _mixed(mixin: type, kind: type) -> type:
    return type(kind.__name__, (mixin, kind), {})


def has_experts(model: nn.Module) -> bool:
    return any("expert" in name or "moe" in name for name, _ in model.named_parameters())


def aux_loss_weight(config: PreTrainedConfig) -> float:
    """The weight of what the stock model adds to the cross-entropy: a router's loss, or Bamba's z-loss."""
    text = config.get_text_config()
    # The dense members of some families, such as Granite 4, Jamba and Doge, keep the weight in their config.
    counts = [getattr(text, key, None) for key in ("num_local_experts", "num_experts")]
    if 0 in counts or 1 in counts or not getattr(text, "is_moe", True):
        return 0.0

    places = config, text, getattr(text, "ffn_config", None)
    weights = (getattr(place, key, None) for place in places for key in _AUX_WEIGHT_KEYS)
    return next((weight for weight in weights if weight is not None), 0.0)


def has_z_loss(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "z_loss_coefficient", 0))
