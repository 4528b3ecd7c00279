"""A stock model's weight files, from what trained and what did not, a file at a time."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from samestep.checkpoint.portable import published_name
from samestep.checkpoint.reading import Checkpoint
from samestep.checkpoint.tensor_files import save_tensors
from samestep.files import user_path, write_json
from samestep.model.anatomy import blocks_of, owner_of, stored_tensors
from samestep.model.spec import ModelSpec
from samestep.model.tuning import adapter_names, is_adapter, lora_config

FILE_BYTES = 2 << 30


def write_weights(checkpoint: Checkpoint, spec: ModelSpec, out: Path) -> None:
    stock = spec.build_stock()
    files = list(_names_by_file(stock))

    places: dict[str, str] = {}
    size = 0
    for number, names in enumerate(files, start=1):
        file = (
            f"model-{number:05d}-of-{len(files):05d}.safetensors" if len(files) > 1 else "model.safetensors"
        )
        tensors = {name: _merged(checkpoint, spec, stock, name) for name in names}
        tensors = revert_weight_conversion(stock, tensors)  # to the names and shapes of published files
        tensors = {published_name(name, stock.config.model_type): t for name, t in tensors.items()}
        save_tensors(tensors, out / file)
        places |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())

    if len(files) > 1:
        write_json(
            out / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places}
        )


def write_adapter(checkpoint: Checkpoint, spec: ModelSpec, out: Path) -> None:
    """As PEFT saves one."""
    config = lora_config(spec.build_stock(), spec.recipe.tuning)
    config.base_model_name_or_path = _base_name(spec)
    config.revision = spec.recipe.model.revision
    config.inference_mode = True
    config.save_pretrained(out)

    # PEFT expects each under all of its names, and those that had no gradient too.
    first_names = {id(parameter): name for name, parameter in spec.meta_model.named_parameters()}
    tensors = {}
    for name, parameter in spec.meta_model.named_parameters(remove_duplicate=False):
        if is_adapter(own := first_names[id(parameter)]):
            value = spec.initial(own) if checkpoint.shape(own) is None else checkpoint.weight(own)
            tensors[f"base_model.model.{name.replace('.default.', '.')}"] = value
    save_tensors(tensors, out / "adapter_model.safetensors")


def _base_name(spec: ModelSpec) -> str | None:
    """As the recipe gives it, except that PEFT cannot open a run's folder."""
    name, base = spec.recipe.model.pretrained, spec.pretrained
    return base.place if name and base and (user_path(name) / "run.json").is_file() else name


def _merged(checkpoint: Checkpoint, spec: ModelSpec, stock: PreTrainedModel, name: str) -> Tensor:
    if checkpoint.shape(name) is not None:
        return checkpoint.weight(name)

    weight = spec.initial(name)
    down, up = adapter_names(name)
    if checkpoint.shape(down) is None:
        return weight
    tuning = spec.recipe.tuning
    change = checkpoint.weight(up) @ checkpoint.weight(down) * (tuning.alpha / tuning.rank)
    return weight + (change.T if isinstance(owner_of(stock, name), Conv1D) else change)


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
