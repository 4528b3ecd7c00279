"""A pretrained model's files, read a tensor at a time and converted by Transformers' own rules.

Most mixtures of experts, for one, store each expert apart and hold a layer's experts as one tensor.
"""

import copy
import json
import pickle
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from samestep.data.fingerprints import file_fact, fingerprint_of
from samestep.data.model_folders import is_checkpoint, is_finished, run_of
from samestep.data.reading import content_hash
from samestep.errors import InputError, first_line
from samestep.files import user_path
from samestep.model.anatomy import stored_tensors
from samestep.model.remote_code import RemoteCode, causal_class, open_config
from samestep.model.transformers_internals import cached_file, convert, is_native, names_when_loaded

Readers = dict[str, Callable[[], Tensor]]

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


class Pretrained:
    """A Hub id, or a model's or run's folder. Weights are downloaded only to be read or fingerprinted."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        *,
        trust_remote_code: bool = False,
        folder: Path | None = None,
        subject: str | None = None,
    ) -> None:
        self.name = name
        local = folder or _lasting(user_path(name), subject or f"model.pretrained: {user_path(name)}")
        self.place = str(local.absolute()) if local.exists() else name
        self.trust_remote_code = trust_remote_code
        self._revision = revision
        self._subject = subject or f"model.pretrained: {name}"  # opens each refusal

    def config(self) -> PreTrainedConfig:
        config = copy.deepcopy(self._opened[0])
        if getattr(config, "quantization_config", None):
            raise self._refused("is quantized, so it cannot be trained. Name the unquantized model.")
        return config

    @property
    def code(self) -> RemoteCode | None:
        return self._opened[1]

    @property
    def is_custom(self) -> bool:
        """Whether a class from outside Transformers makes the model."""
        config, code = self._opened
        return bool(code) or not is_native(causal_class(config.model_type) or type(config))

    @cached_property
    def _opened(self) -> tuple[PreTrainedConfig, RemoteCode | None]:
        trusted = self.trust_remote_code
        return open_config(self.place, self._subject, revision=self._revision, trust_remote_code=trusted)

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

    def readers(self, meta_model: PreTrainedModel) -> Readers:
        """For each tensor that the model stores, a function that reads it."""
        in_files = self._stored()
        stored = converted(in_files, meta_model) or in_files

        aliases: dict[int, list[str]] = {}  # a tied tensor may be stored under any of its names
        for name, tensor in meta_model.state_dict(keep_vars=True).items():
            aliases.setdefault(id(tensor), []).append(name)

        readers = {}
        for name, tensor in stored_tensors(meta_model).items():
            key = next((key for key in aliases[id(tensor)] if key in stored), None)
            if key is None:
                return self._read_whole(meta_model)
            shape, readers[name] = stored[key]
            if shape != tuple(tensor.shape):
                raise self._refused(
                    f"has {key} of shape {list(shape)}, where its config with model.config needs "
                    f"{list(tensor.shape)}. A pretrained model's sizes cannot be changed."
                )
        return readers

    def _stored(self) -> dict[str, StoredTensor]:
        stored: dict[str, StoredTensor] = {}
        for path in self._weight_files:
            try:
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt") as file:
                        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in list(file.keys())}
                else:
                    shapes = {key: tuple(tensor.shape) for key, tensor in _unpickled(path).items()}
            except (SafetensorError, RuntimeError, OSError, pickle.UnpicklingError) as error:
                raise self._refused(f"has weights that cannot be read: {path}: {first_line(error)}") from None
            stored |= {key: StoredTensor(shape, partial(_read, path, key)) for key, shape in shapes.items()}
        return stored

    def _read_whole(self, meta_model: PreTrainedModel) -> Readers:
        """Transformers has the last word on files in which a tensor was not found."""
        try:
            options = {"revision": self._revision, "config": meta_model.config, "dtype": "auto"}
            model = whole_model(self.place, self._subject, type(meta_model), **options)
        except RuntimeError as error:
            raise self._refused(f"has weights that do not make up its model: {first_line(error)}") from None
        return {name: tensor.detach for name, tensor in model.state_dict().items()}

    @cached_property
    def _weight_files(self) -> list[Path]:
        for name in _WEIGHT_FILES:
            if whole := self._file(name):
                return [whole]
            if index := self._file(f"{name}.index.json"):
                return self._files_listed_in(index)
        raise self._refused(f"has no {' or '.join(_WEIGHT_FILES)}, or it could not be downloaded.")

    def _files_listed_in(self, index: Path) -> list[Path]:
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._refused(f"has a damaged {index.name}. Copy or download the model again.") from None

        paths = []
        for name in names:
            if not (path := self._file(name)):
                raise self._refused(f"lacks {name}, which its index lists.")
            paths.append(path)
        return paths

    def _file(self, name: str) -> Path | None:
        try:
            found = cached_file(self.place, name, revision=self._revision)
        except OSError:
            return None
        return Path(found) if found else None

    def _refused(self, reason: str) -> InputError:
        return InputError(f"{self._subject} {reason}")


def whole_model(
    place: str, subject: str, kind: Any = AutoModelForCausalLM, **options: Any
) -> PreTrainedModel:
    """`from_pretrained`, which by itself fills in whatever is absent at random. `subject` opens a refusal."""
    model, report = kind.from_pretrained(
        place, trust_remote_code=False, ignore_mismatched_sizes=True, output_loading_info=True, **options
    )
    if absent := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise InputError(
            f"{subject}: {len(absent)} of the model's tensors are missing or of another shape, such as "
            f"{absent[0]}. Check that the config is these weights' own; `samestep import` converts weights "
            "saved under other names."
        )
    return model


def _lasting(place: Path, subject: str) -> Path:
    """A run must find the same base weights whenever it resumes, and checkpoints come and go."""
    if not (is_checkpoint(place) or run_of(place)):
        return place
    if is_finished(place):
        return place / "model"
    command = shlex.join(["samestep", "export", str(place), "--out", "DIR"])
    raise InputError(f"{subject} holds no finished model. Run `{command}`, and name that.")


def _read(path: Path, key: str) -> Tensor:
    # Opened anew each time: the pages of a mapping that stays open count as this process's memory.
    if path.suffix != ".safetensors":
        return _unpickled(path)[key].clone()
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).clone()


def _unpickled(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def converted(stored: dict[str, StoredTensor], meta_model: PreTrainedModel) -> dict[str, StoredTensor] | None:
    """`stored`, under the model's names and in its shapes. Nothing is read yet.

    None where only `from_pretrained` can do it: the rules are no public interface, and may move.
    """
    try:
        found, conversions = _sorted_out(stored, meta_model)
        for conversion in conversions:
            blanks = conversion.apply(lambda source: torch.empty(source.shape, device="meta"))
            found |= {
                name: StoredTensor(tuple(t.shape), partial(conversion.read, name))
                for name, t in blanks.items()
            }
    except (ImportError, AttributeError, TypeError, ValueError, RuntimeError):
        return None
    return found


@dataclass(frozen=True)
class _Conversion:
    """One use of a converter: the stored tensors that together make one or more of the model's."""

    converter: Any
    meta_model: PreTrainedModel
    first_name: str  # of the tensors that it makes
    sources: list[
        tuple[str, str, StoredTensor]
    ]  # each with its key, and the converter's pattern that this matches

    def read(self, name: str) -> Tensor:
        return self.apply(lambda source: source.read())[name].contiguous()

    def apply(self, value_of: Callable[[StoredTensor], Tensor]) -> dict[str, Tensor]:
        sources = [(key, pattern, value_of(source)) for key, pattern, source in self.sources]
        return convert(self.converter, self.meta_model, self.first_name, sources)


def _sorted_out(
    stored: dict[str, StoredTensor], meta_model: PreTrainedModel
) -> tuple[dict[str, StoredTensor], list[_Conversion]]:
    """The tensors that need at most a new name, and the conversions of the rest."""
    held = meta_model.state_dict()
    renamed: dict[str, StoredTensor] = {}
    conversions: dict[str, _Conversion] = {}
    for key, name, converter, pattern in names_when_loaded(list(stored), meta_model):
        if name not in held:
            renamed.setdefault(key, stored[key])
        elif pattern is None:
            renamed.setdefault(name, stored[key])
        else:
            conversion = conversions.setdefault(name, _Conversion(converter, meta_model, name, []))
            conversion.sources.append((key, pattern, stored[key]))
    return renamed, list(conversions.values())
