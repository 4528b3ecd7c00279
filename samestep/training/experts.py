"""A step's load on each layer's experts, and the routing bias that evens it out (DeepSeek-V3's)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from samestep.errors import InputError
from samestep.model.routing import ExpertLayer, Routing, expert_layers
from samestep.model.spec import ModelSpec
from samestep.parallel.world import World

KEY = "optim.routing_bias_rate"

Loads = dict[ExpertLayer, Tensor]  # [experts]: the tokens that each got


def _has_routing_bias(spec: ModelSpec) -> bool:
    return any(layer.bias for layer in expert_layers(spec.meta_model))


def require_routing_bias(spec: ModelSpec) -> None:
    """If the recipe asks for its update."""
    if not spec.recipe.optim.routing_bias_rate:
        return
    if not _has_routing_bias(spec):
        raise InputError(
            f"{KEY}: this {spec.config.model_type} has no routing bias of DeepSeek-V3's kind, with one "
            "number for each expert. Set it to 0."
        )
    if spec.recipe.tuning.method == "lora":
        raise InputError(f"{KEY}: a LoRA adapter cannot hold a routing bias. Set it to 0, or tune in full.")


def routing_notes(spec: ModelSpec) -> Iterator[str]:
    rate = spec.recipe.optim.routing_bias_rate
    if rate:
        yield f"each update moves the routing bias by {rate:g}, toward an even load"
    elif not spec.pretrained and _has_routing_bias(spec):
        yield f"its routing bias will not move to even the experts' load: set {KEY}, 0.001 in DeepSeek-V3"


def step_loads(routing: Routing, world: World) -> Loads:
    """Over all processes, which all call this."""
    if not routing.layers:
        return {}
    own = routing.counts()
    totals = torch.tensor(world.total(*own.flatten().tolist()), dtype=torch.int64).view_as(own)
    return {layer: row[: layer.experts] for layer, row in zip(routing.layers, totals, strict=True)}


def load_metrics(loads: Loads) -> dict[str, float]:
    counted = {layer.label: load.double() for layer, load in loads.items() if load.any()}
    busiest = {f"expert_load/{label}": float(load.max() / load.mean()) for label, load in counted.items()}
    idle = {f"idle_experts/{label}": float((load == 0).double().mean()) for label, load in counted.items()}
    return busiest | idle


def balance(routing: Routing, loads: Loads, rate: float) -> None:
    """Raise the bias of each expert that got fewer tokens than the mean, and lower it if it got more."""
    biases = routing.biases
    for layer, load in loads.items():
        if not (rate and layer.bias):
            continue
        if not load.any():
            raise InputError(
                f"{KEY}: the choices that {layer.bias} steers could not be counted. Set it to 0."
            )
        bias, direction = biases[layer.bias], (load.sum() - load * layer.experts).sign()
        bias.add_(direction.to(bias).view_as(bias), alpha=rate)
