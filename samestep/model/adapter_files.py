"""PEFT's adapter folder: the names in it, and reading one to go on from."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from samestep.config.training import Tuning
from samestep.console import warn
from samestep.data.fingerprints import fingerprint_of
from samestep.data.model_folders import adapter_folder
from samestep.data.reading import remembered_hash
from samestep.errors import InputError, first_line
from samestep.model.anatomy import expert_stacks
from samestep.model.expert_adapters import stack_adapter_names
from samestep.model.pretrained import Pretrained
from samestep.model.token_rows import ROWS
from samestep.model.transformers_internals import (
    adapted_module,
    adapter_file_key,
    is_adapter,
    is_adapter_input,
    rows_file_key,
    stack_file_keys,
)
from samestep.model.tuning import Additions

WEIGHTS = "adapter_model.safetensors"
# With any of these, the adapter is more than its two matrices' product at one scale.
_VARIANTS = ("use_dora", "use_qalora", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model's weights
_MERGE = "Merge it with PEFT, and name the result as model.pretrained."


def file_keys(meta_model: PreTrainedModel) -> dict[str, str]:
    """From each key of a model's adapter file to its parameter's first name. Some share a parameter."""
    first_names = {id(parameter): name for name, parameter in meta_model.named_parameters()}
    keys = {}
    for name, parameter in meta_model.named_parameters(remove_duplicate=False):
        if is_adapter(name) and name.endswith(".weight"):
            keys[adapter_file_key(name)] = first_names[id(parameter)]
        elif name.endswith(f".{ROWS}") and name == first_names[id(parameter)]:
            keys[rows_file_key(name.removesuffix(f".{ROWS}"))] = name

    names = set(first_names.values())
    stacks = [stack for stack in expert_stacks(meta_model) if stack_adapter_names(stack)[0] in names]
    places = [stack.rpartition(".")[0] for stack in stacks]
    for index, (stack, place) in enumerate(zip(stacks, places, strict=True)):
        keys |= dict(
            zip(
                stack_file_keys(place, places[index + 1 :].count(place)),
                stack_adapter_names(stack),
                strict=True,
            )
        )
    return keys


class SavedAdapter:
    """`tuning.adapter`."""

    def __init__(self, name: str) -> None:
        self._folder = adapter_folder(name)
        try:
            self._config: dict[str, Any] = dict(
                json.loads((self._folder / "adapter_config.json").read_bytes())
            )
            with safe_open(self._folder / WEIGHTS, "pt") as file:
                self._shapes = {key: tuple(file.get_slice(key).get_shape()) for key in list(file.keys())}
            self._rank, self._alpha = int(self._config["r"]), float(self._config["lora_alpha"])
        except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
            raise self._refused(f"is no whole LoRA adapter in safetensors: {first_line(error)}") from None

        others = [key for key in _VARIANTS if self._config.get(key)]
        others += ["peft_type"] * (self._config.get("peft_type") != "LORA")
        others += ["init_lora_weights"] * (self._config.get("init_lora_weights", True) not in _PLAIN_STARTS)
        if others:
            raise self._refused(f"is no plain LoRA, by its {others[0]}. {_MERGE}")
        if self._config.get("use_rslora"):
            self._alpha *= math.sqrt(self._rank)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(remembered_hash(self._folder / WEIGHTS), self._alpha, self._token_ids)

    def require_base(self, base: Pretrained | None) -> None:
        own = self._config.get("base_model_name_or_path")
        if base is None:
            raise self._refused(f"needs its base model, {own}, as model.pretrained.")
        if Path(base.place).resolve() == self._folder.resolve().parent and self._folder.name == "adapter":
            raise self._refused(
                f"is already merged into {base.name}. Set model.pretrained={own}, or tuning.adapter=null."
            )
        if own and Path(own).name != Path(base.name).name and own != base.place:
            warn(f"tuning.adapter: it was trained on {own}, and model.pretrained is {base.name}.")

    def additions(self, tuning: Tuning) -> Additions:
        """Its own settings. A recipe may repeat them."""
        modules = list(filter(None, map(adapted_module, self._shapes)))
        fused = bool(self._config.get("target_parameters"))
        targets = [name for name in modules if not (fused and name.endswith("experts"))]
        tokens = sorted({token for ids in self._token_ids.values() for token in ids})
        found = replace(Additions(self._rank, self._alpha, targets, fused), trained_tokens=tokens)

        for key, value in tuning.model_dump(
            include={"rank", "alpha", "experts"}, exclude_defaults=True
        ).items():
            if value != getattr(found, key):
                raise self._refused(f"sets the {key} to {getattr(found, key)}. Unset tuning.{key}.")
        endings = tuple(f".{target}" for target in tuning.targets)
        has_each = all(any(f".{name}".endswith(ending) for name in targets) for ending in endings)
        if endings and not (has_each and all(f".{name}".endswith(endings) for name in targets)):
            raise self._refused("has other targets than the recipe. Unset tuning.targets.")
        return found

    def require_fit(self, meta_model: PreTrainedModel) -> None:
        keys = file_keys(meta_model)
        if extra := sorted(self._shapes.keys() - keys.keys()):
            raise self._refused(f"holds {extra[0]}, which is no adapter of this model's layers. {_MERGE}")
        for key, name in keys.items():
            parameter, shape = meta_model.get_parameter(name), self._shapes.get(key)
            expected = tuple(parameter.shape)
            if name.endswith(f".{ROWS}"):
                expected = len(self._ids_of(name)), expected[1]
                shape = shape or (0, expected[1])
            if shape != expected or not (
                parameter.requires_grad or is_adapter_input(name) or self._is_zero(key)
            ):
                found = f"has {key} of shape {list(shape)}" if shape else f"lacks {key}"
                raise self._refused(f"{found}, which this model cannot train. {_MERGE}")

    def over(self, fresh: Tensor, name: str, key: str, tokens: Sequence[int]) -> Tensor:
        """A parameter's value. Of the rows of `tokens`, those that the adapter lacks stay as in `fresh`."""
        if key not in self._shapes:
            return fresh
        saved = self._read(key)
        if not name.endswith(f".{ROWS}"):
            return saved
        fresh[[tokens.index(token) for token in self._ids_of(name)]] = saved
        return fresh

    @property
    def _token_ids(self) -> dict[str, list[int]]:
        """By the end of a layer's name. A bare list is the embedding's, whatever that is called."""
        given = self._config.get("trainable_token_indices") or {}
        return given if isinstance(given, dict) else {"": given}

    def _read(self, key: str) -> Tensor:
        with safe_open(self._folder / WEIGHTS, "pt") as file:
            return file.get_tensor(key).float().clone()

    def _is_zero(self, key: str) -> bool:
        """As is the adapter of a layer that text gives no gradient, such as one for images."""
        return not self._read(key).any()

    def _ids_of(self, name: str) -> list[int]:
        layer = name.removesuffix(f".{ROWS}")
        is_saved = rows_file_key(layer) in self._shapes
        return next((ids for end, ids in self._token_ids.items() if is_saved and layer.endswith(end)), [])

    def _refused(self, reason: str) -> InputError:
        return InputError(f"tuning.adapter: {self._folder} {reason}")
