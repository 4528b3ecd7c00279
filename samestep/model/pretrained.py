"""A pretrained model's files, read a tensor at a time."""

import json
import pickle
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from samestep.data.fingerprints import file_fact, fingerprint_of
from samestep.data.reading import content_hash
from samestep.errors import InputError, first_line
from samestep.files import user_path
from samestep.model.anatomy import stored_tensors

Readers = dict[str, Callable[[], Tensor]]

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_OLDER_NAMES = {"lm_head.weight": "embed_out.weight"}


class Pretrained:
    """A Hub id or a folder. No weights are downloaded until they, or the fingerprint, are asked for."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        local = user_path(name)
        self.place = str(local.absolute()) if local.exists() else name
        self._revision = revision

    def config(self) -> PreTrainedConfig:
        try:
            config = AutoConfig.from_pretrained(self.place, revision=self._revision, trust_remote_code=False)
        except Exception as error:  # Transformers and the Hub client raise many kinds
            raise self._refused(
                f"is no model folder or Hub model that can be read: {first_line(error)}"
            ) from None
        if getattr(config, "quantization_config", None):
            raise self._refused("is quantized, so it cannot be trained. Name the unquantized model.")
        return config

    def generation_config(self) -> GenerationConfig | None:
        found = self._file("generation_config.json")
        try:
            return GenerationConfig.from_pretrained(found.parent) if found else None
        except (OSError, ValueError) as error:
            raise self._refused(
                f"has a generation_config.json that is not valid: {first_line(error)}"
            ) from None

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the weights by content, wherever they lie."""
        hashes = [file_fact(path, "content hash", partial(content_hash, path)) for path in self._weight_files]
        return fingerprint_of(hashes)

    def readers(self, skeleton: PreTrainedModel) -> Readers:
        """For each tensor that the model stores, a function that reads it."""
        stored = self._stored()
        tensors = stored_tensors(skeleton)
        prefix = f"{skeleton.base_model_prefix}."

        aliases: dict[int, list[str]] = {}
        for name, tensor in skeleton.state_dict(keep_vars=True).items():
            aliases.setdefault(id(tensor), []).extend(
                [name, name.removeprefix(prefix), _OLDER_NAMES.get(name, "")]
            )

        readers = {}
        for name, tensor in tensors.items():
            key = next((key for key in aliases[id(tensor)] if key in stored), None)
            if key is None:
                return self._converted(skeleton)
            shape, readers[name] = stored[key]
            if shape != tuple(tensor.shape):
                raise self._refused(
                    f"has {key} of shape {list(shape)}, where its config with model.config needs "
                    f"{list(tensor.shape)}. A pretrained model's sizes cannot be changed."
                )
        return readers

    def _stored(self) -> dict[str, tuple[tuple[int, ...], Callable[[], Tensor]]]:
        stored: dict[str, tuple[tuple[int, ...], Callable[[], Tensor]]] = {}
        for path in self._weight_files:
            try:
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt") as file:
                        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in list(file.keys())}
                else:
                    shapes = {key: tuple(tensor.shape) for key, tensor in _unpickled(path).items()}
            except (SafetensorError, RuntimeError, OSError, pickle.UnpicklingError) as error:
                raise self._refused(f"has weights that cannot be read: {path}: {first_line(error)}") from None
            stored |= {key: (shape, partial(_read, path, key)) for key, shape in shapes.items()}
        return stored

    def _converted(self, skeleton: PreTrainedModel) -> Readers:
        """Some architectures store other tensors than they hold. Transformers converts them, all at once."""
        model, report = AutoModelForCausalLM.from_pretrained(
            self.place,
            revision=self._revision,
            config=skeleton.config,
            dtype="auto",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        # Transformers fills in whatever is absent at random, and carries on.
        if absent := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
            raise self._refused(
                f"lacks {len(absent)} of the model's tensors, such as {absent[0]}. Check model.config; "
                "`samestep import` converts weights saved under other names."
            )
        return {name: tensor.detach for name, tensor in model.state_dict().items()}

    @cached_property
    def _weight_files(self) -> list[Path]:
        for name in _WEIGHT_FILES:
            if whole := self._file(name):
                return [whole]
            if index := self._file(f"{name}.index.json"):
                parts = {
                    part: self._file(part) for part in json.loads(index.read_bytes())["weight_map"].values()
                }
                if absent := [part for part, path in parts.items() if path is None]:
                    raise self._refused(f"lacks {absent[0]}, which its index lists.")
                return [path for _, path in sorted(parts.items()) if path]
        raise self._refused(f"has no {' or '.join(_WEIGHT_FILES)}, or it could not be downloaded.")

    def _file(self, name: str) -> Path | None:
        try:
            found = cached_file(self.place, name, revision=self._revision)
        except OSError:
            return None
        return Path(found) if found else None

    def _refused(self, reason: str) -> InputError:
        return InputError(f"model.pretrained: {self.name} {reason}")


def _read(path: Path, key: str) -> Tensor:
    # Opened anew each time: the pages of a mapping that stays open count as this process's memory.
    if path.suffix != ".safetensors":
        return _unpickled(path)[key].clone()
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).clone()


def _unpickled(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
