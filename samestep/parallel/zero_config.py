"""DeepSpeed's config: the user's settings, under those that the recipe alone decides."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samestep.config import Recipe
from samestep.errors import InputError, first_line

Settings = dict[str, Any]

_SOURCE = "samestep_source"  # the file that the settings came from, for messages
_ONE_SOURCE = "The recipe is the one source of"
# At any value but this, each changes the step, or puts the optimizer's state where no checkpoint reaches it.
_FIXED = {
    "amp.enabled": False,
    "torch_autocast.enabled": False,
    "tensor_parallel": {},
    "expert_parallel.enabled": False,
    "data_efficiency.enabled": False,
    "gradient_allreduce_op": "mean",
    "managed_gradient_accumulation": True,
    "bf16.bf16_master_weights_and_grads": False,
    "bf16.bf16_optimizer_states": False,
    "fp16.fp16_master_weights_and_grads": False,
    "zero_optimization.reflow": None,
    "zero_optimization.zenflow": None,
    "zero_optimization.offload_optimizer.ratio": 1,
    "zero_optimization.offload_optimizer.super_offload": False,
    "zero_optimization.zero_quantized_weights": False,
    "zero_optimization.zero_quantized_nontrainable_weights": False,
    "zero_optimization.zero_quantized_gradients": False,
}
_VARIABLES = {
    "deepspeed_config_file": "DEEPSPEED_CONFIG_FILE",
    "zero_stage": "DEEPSPEED_ZERO_STAGE",
    "offload_optimizer_device": "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "gradient_clipping": "GRADIENT_CLIPPING",
    "gradient_accumulation_steps": "GRADIENT_ACCUMULATION_STEPS",
}


def launch_settings() -> Settings:
    """From what `accelerate launch` passed on of its `deepspeed_config`."""
    keys = {key: os.environ.get(f"ACCELERATE_{variable}") for key, variable in _VARIABLES.items()}
    if "gradient_clipping" not in os.environ.get("ACCELERATE_CONFIG_DS_FIELDS", ""):
        del keys["gradient_clipping"]  # the launcher's default, not the user's wish
    return read_settings(keys)


def read_settings(keys: Mapping[str, Any]) -> Settings:
    """From a launch config's `deepspeed_config`, and the JSON file that it may name. "auto" means unset."""
    keys = {key: value for key, value in keys.items() if str(value).lower() not in ("none", "auto", "")}
    path = keys.get("deepspeed_config_file")
    try:
        settings = _without_auto(json.loads(Path(path).read_bytes())) if path else {}
        zero = settings.setdefault("zero_optimization", {})
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"{path}: not a DeepSpeed config: {first_line(error)}") from None
    settings[_SOURCE] = path or "the launch config"

    zero.setdefault("stage", int(keys.get("zero_stage", 2)))
    for key in ("offload_optimizer", "offload_param"):
        if device := keys.get(f"{key}_device"):
            zero.setdefault(key, {"device": device})
    if "gradient_clipping" in keys:
        settings.setdefault("gradient_clipping", float(keys["gradient_clipping"]))
    if (count := int(keys.get("gradient_accumulation_steps", 1))) > 1:  # the launcher's default is 1
        settings.setdefault("gradient_accumulation_steps", count)
    return settings


def offloads_optimizer(settings: Settings) -> bool:
    return _get(settings, "zero_optimization.offload_optimizer.device") == "cpu"


def precision_in(settings: Settings) -> str | None:
    return next((name for name in ("bf16", "fp16") if _get(settings, f"{name}.enabled")), None)


def buffer_sizes(settings: Settings, block: int) -> dict[str, int]:
    """In parameters, for a model with `block` of them in a block, unless the user's settings give them.

    DeepSpeed's own defaults, here the ceilings, would leave all of a model under 500M whole on each process.
    """
    sizes = {
        "reduce_bucket_size": min(block, 500_000_000),
        "stage3_prefetch_bucket_size": min(block, 50_000_000),
        "stage3_max_live_parameters": min(2 * block, 1_000_000_000),  # what prefetching may reach
        "stage3_max_reuse_distance": min(block, 1_000_000_000),
        "sub_group_size": 1_000_000_000,
    }
    given = settings.get("zero_optimization", {})
    return {key: given.get(key, given.get(key.removeprefix("stage3_"), size)) for key, size in sizes.items()}


def require_agreement(settings: Settings, recipe: Recipe, precision: str, device_type: str) -> None:
    """Refuse, by key, whatever would make DeepSpeed take another step than the recipe's."""
    if (stage := settings["zero_optimization"]["stage"]) not in (1, 2, 3):
        raise _conflict(
            settings, "zero_optimization.stage", f"{stage} is no ZeRO. Use 1, 2 or 3, or a DDP layout."
        )
    for key, owner in [("optimizer", "optim"), ("scheduler", "schedule")]:
        if key in settings:
            raise _conflict(settings, key, f"remove it. {_ONE_SOURCE} the {key}, in its `{owner}` keys.")
    for key, value in _FIXED.items():
        if _get(settings, key) not in (None, value):
            raise _conflict(settings, key, "not supported, since it changes the step. Remove it.")
    for key in ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"):
        if _get(settings, key) == "nvme":
            raise _conflict(settings, key, "nvme is not supported. Use cpu.")
    _require_equal(settings, _decided(recipe, precision))

    if precision == "fp16" and device_type == "cpu":
        raise InputError("train.precision: DeepSpeed has no fp16 on a CPU. Use bf16 or fp32.")
    if recipe.optim.name == "muon" and offloads_optimizer(settings):
        raise InputError("optim.name: muon cannot be offloaded to the CPU. Drop the offload, or use FSDP.")


def engine_config(
    settings: Settings,
    recipe: Recipe,
    precision: str,
    *,
    rows: int,
    accumulation_steps: int,
    processes: int,
    block: int,
) -> Settings:
    sizes = {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": accumulation_steps,
        "train_batch_size": rows * accumulation_steps * processes,
    }
    _require_equal(settings, sizes)

    config = copy.deepcopy({key: value for key, value in settings.items() if key != _SOURCE})
    for key, size in buffer_sizes(settings, block).items():
        config["zero_optimization"].pop(key.removeprefix("stage3_"), None)  # its other name
        config["zero_optimization"][key] = size

    wishes: Settings = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    wishes |= {"gradient_clipping": 0.0, "fp16.loss_scale": 1.0}  # the trainer does both, as on every layout
    # It also says which micro-batch is a step's last, so DeepSpeed has no count to divide by.
    wishes |= {"gradient_accumulation_steps": 1, "train_batch_size": rows * processes}

    for key, value in (_decided(recipe, precision) | sizes | wishes).items():
        *parents, last = key.split(".")
        section = config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return config


def _decided(recipe: Recipe, precision: str) -> Settings:
    return {
        "gradient_clipping": recipe.optim.clip or 0.0,
        "bf16.enabled": precision == "bf16",
        "fp16.enabled": precision == "fp16",
        "data_types.grad_accum_dtype": "fp32",
        "communication_data_type": "fp32",
        "zero_optimization.compute_grad_norm": True,
    }


def _require_equal(settings: Settings, decided: Mapping[str, Any]) -> None:
    for key, value in decided.items():
        if (given := _get(settings, key)) not in (None, value):
            raise _conflict(
                settings,
                key,
                f"{json.dumps(given)}, where the recipe gives {json.dumps(value)}. {_ONE_SOURCE} batch size, "
                'clipping and precision; remove the key, or set it to "auto".',
            )


def _conflict(settings: Settings, key: str, reason: str) -> InputError:
    return InputError(f"{settings.get(_SOURCE, 'the launch config')}: {key}: {reason}")


def _get(settings: Any, key: str) -> Any:
    for part in key.split("."):
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings


def _without_auto(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_auto(inner) for key, inner in value.items() if inner != "auto"}
    return value
