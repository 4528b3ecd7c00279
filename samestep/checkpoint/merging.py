"""A stock model's weight files, from what trained and what did not, a file at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from samestep.checkpoint.reading import Checkpoint
from samestep.checkpoint.stock import published_name
from samestep.checkpoint.tensor_files import save_tensors
from samestep.data.model_folders import is_checkpoint, run_of
from samestep.files import user_path, write_json
from samestep.model.anatomy import blocks_of, owner_of, stored_tensors
from samestep.model.custom import is_custom
from samestep.model.spec import ModelSpec
from samestep.model.transformers_internals import (
    adapter_file_key,
    adapter_names,
    declared_ties,
    is_adapter,
    is_adapter_input,
    revert_weight_conversion,
)
from samestep.model.tuning import lora_config

FILE_BYTES = 2 << 30


def write_weights(checkpoints: Sequence[Checkpoint], spec: ModelSpec, out: Path) -> None:
    """The mean of the checkpoints' models."""
    stock = spec.build_stock()
    files, aliases = list(_names_by_file(stock)), _undeclared_ties(stock)

    places: dict[str, str] = {}
    size = 0
    for number, names in enumerate(files, start=1):
        file = (
            f"model-{number:05d}-of-{len(files):05d}.safetensors" if len(files) > 1 else "model.safetensors"
        )
        tensors = {name: _merged(checkpoints, spec, stock, name) for name in names}
        tensors |= {alias: tensors[name].clone() for alias, name in aliases.items() if name in tensors}
        tensors = revert_weight_conversion(stock, tensors)  # to the names and shapes of published files
        tensors = {published_name(name, stock.config.model_type): t for name, t in tensors.items()}
        save_tensors(tensors, out / file)
        places |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())

    if len(files) > 1:
        write_json(
            out / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places}
        )


def write_adapter(checkpoints: Sequence[Checkpoint], spec: ModelSpec, out: Path) -> None:
    """As PEFT saves one. The mean of several is an adapter whose rank is the sum of theirs."""
    config, count = lora_config(spec.build_stock(), spec.recipe.tuning), len(checkpoints)
    config.r, config.lora_alpha = config.r * count, config.lora_alpha * count
    config.base_model_name_or_path = _base_name(spec)
    config.revision = spec.recipe.model.revision
    config.inference_mode = True
    config.save_pretrained(out)

    # PEFT expects each under all of its names, and those that had no gradient too.
    first_names = {id(parameter): name for name, parameter in spec.meta_model.named_parameters()}
    tensors = {}
    for name, parameter in spec.meta_model.named_parameters(remove_duplicate=False):
        if is_adapter(own := first_names[id(parameter)]):
            parts = [spec.initial(own) if c.shape(own) is None else c.weight(own) for c in checkpoints]
            value = torch.cat(parts) if is_adapter_input(own) else torch.cat(parts, 1) / count
            tensors[adapter_file_key(name)] = value
    save_tensors(tensors, out / "adapter_model.safetensors")


def _base_name(spec: ModelSpec) -> str | None:
    """As the recipe gives it, except that PEFT cannot open a run's folder."""
    name, base = spec.recipe.model.pretrained, spec.pretrained
    by_run = name and (run_of(user_path(name)) or is_checkpoint(user_path(name)))
    return base.place if base and by_run else name


def _merged(checkpoints: Sequence[Checkpoint], spec: ModelSpec, stock: PreTrainedModel, name: str) -> Tensor:
    if checkpoints[0].shape(name) is not None:
        return _mean(checkpoint.weight(name) for checkpoint in checkpoints)

    weight = spec.initial(name)
    if any(name in checkpoint.buffers for checkpoint in checkpoints):
        return _mean(checkpoint.buffer(name, weight) for checkpoint in checkpoints)

    down, up = adapter_names(name)
    if checkpoints[0].shape(down) is None:
        return weight
    tuning = spec.recipe.tuning
    change = _mean(c.weight(up) @ c.weight(down) for c in checkpoints) * (tuning.alpha / tuning.rank)
    return weight + (change.T if isinstance(owner_of(stock, name), Conv1D) else change)


def _mean(tensors: Iterator[Tensor]) -> Tensor:
    """A running mean, which leaves numbers that never changed exactly as they are."""
    mean = next(tensors)
    for count, tensor in enumerate(tensors, start=2):
        mean = mean.lerp(tensor, 1 / count)
    return mean


def _undeclared_ties(stock: PreTrainedModel) -> dict[str, str]:
    """The other names of weights that a constructor ties by hand. `from_pretrained` would draw them anew."""
    if not is_custom(stock):
        return {}
    first_names = {id(tensor): name for name, tensor in stored_tensors(stock).items()}
    declared = {name for pair in (declared_ties(stock) or {}).items() for name in pair}
    names = {name: first_names.get(id(t), name) for name, t in stock.state_dict(keep_vars=True).items()}
    return {name: first for name, first in names.items() if name != first and name not in declared}


def _names_by_file(stock: PreTrainedModel) -> Iterator[list[str]]:
    """A block is never divided, since its tensors may be converted together."""
    prefix = f"{blocks_of(stock)[0]}."
    units: dict[str, dict[str, int]] = {}
    for name, tensor in stored_tensors(stock).items():
        unit = name.removeprefix(prefix).partition(".")[0] if name.startswith(prefix) else name
        units.setdefault(unit, {})[name] = tensor.nbytes

    names: list[str] = []
    size = 0
    for sizes in units.values():
        if names and size + sum(sizes.values()) > FILE_BYTES:
            yield names
            names, size = [], 0
        names += sizes
        size += sum(sizes.values())
    yield names
