"""Which classes make a model: Transformers' own, those that the caller registered, or a model's own code.

Transformers' Auto classes are never told to trust. They would register what they load, and so the next run
in the process would be trusting too.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from samestep.console import warn
from samestep.data.fingerprints import fingerprint_of
from samestep.data.locking import locked
from samestep.data.tokenizers.stock import TO_TRUST
from samestep.errors import InputError, first_line
from samestep.model.transformers_internals import (
    REMOTE_CODE_CACHE,
    cached_file,
    get_class_from_dynamic_module,
    get_relative_imports,
    is_native,
    is_remote,
)

REGISTER = (
    "If it is your own, call AutoConfig.register and AutoModelForCausalLM.register, and then samestep, in "
    "one Python program."
)

_CONFIG, _MODEL = "AutoConfig", "AutoModelForCausalLM"
_REFERENCE = re.compile(r"(?:(?P<repository>.+)--)?(?P<module>[\w-]+)\.(?P<name>\w+)")


@dataclass(frozen=True)
class RemoteCode:
    """A model's own code, which has been admitted and imported."""

    files: dict[str, bytes]
    model_class: type[PreTrainedModel]

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self.files)


def open_config(
    place: str, subject: str, *, revision: str | None = None, trust_remote_code: bool = False
) -> tuple[PreTrainedConfig, RemoteCode | None]:
    """Of a folder or a Hub model. It keeps its `auto_map` only with the code. `subject` opens a refusal."""
    try:
        settings, _ = PreTrainedConfig.get_config_dict(place, revision=revision)
        kind, offered = settings.get("model_type"), _MODEL in (settings.get("auto_map") or {})
        known = causal_class(kind) if isinstance(kind, str) else None
        if known and is_remote(known) and (offered or not trust_remote_code):
            known, offered = None, True  # code that was trusted before has registered itself

        if offered and trust_remote_code and (known is None or is_native(known)):
            return _with_own_code(place, revision, settings, subject)
        if offered and known is None:
            raise InputError(f"{subject} needs code of its own. {TO_TRUST}")
        if kind and known is None:
            raise InputError(f"{subject} is a {kind}, which is {unknown(kind)}")
        if offered and known and is_native(known):
            warn(f"{subject} has code of its own, but Transformers' {known.__name__} runs. {TO_TRUST}")
        config = AutoConfig.from_pretrained(place, revision=revision, trust_remote_code=False)
    except InputError:
        raise
    except Exception as error:  # Transformers and the Hub client raise many kinds
        raise InputError(
            f"{subject} is no model folder or Hub model that can be read: {first_line(error)}"
        ) from None

    vars(config).pop("auto_map", None)
    return config, None


def causal_class(model_type: str) -> type[PreTrainedModel] | None:
    """The one that `AutoModelForCausalLM` would build."""
    known = model_type in CONFIG_MAPPING and CONFIG_MAPPING[model_type] in MODEL_FOR_CAUSAL_LM_MAPPING
    return MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[model_type]] if known else None


def unknown(model_type: str) -> str:
    """The end of a refusal, for a type that has no `causal_class`."""
    if model_type not in CONFIG_MAPPING:
        return f"not a causal language model that Transformers knows. {REGISTER}"
    if is_native(config_class := CONFIG_MAPPING[model_type]):
        return "not a causal language model that Transformers knows."
    return (
        f"registered with AutoConfig only. Call AutoModelForCausalLM.register({config_class.__name__}, ...)."
    )


def _with_own_code(
    place: str, revision: str | None, settings: dict[str, Any], subject: str
) -> tuple[PreTrainedConfig, RemoteCode]:
    references = {key: _REFERENCE.fullmatch(str(value)) for key, value in settings["auto_map"].items()}
    needed = [key for key in (_CONFIG, _MODEL) if key in references]
    files: dict[str, bytes] = {}
    try:
        for key in needed:
            if not (reference := references[key]):
                raise ValueError(f"its auto_map should give {key} as module.Class")
            home = reference["repository"] or place
            _gather(files, reference["module"], home, revision if home == place else None)

        # An export holds the code itself, so it names no other repository.
        auto_map = {
            key: f"{found['module']}.{found['name']}"
            for key, found in references.items()
            if found and f"{found['module']}.py" in files
        }
        classes = _imported(files, {key: auto_map[key] for key in needed})
        config_class = classes.get(_CONFIG) or CONFIG_MAPPING[settings["model_type"]]
        config = config_class.from_dict(settings | {"auto_map": auto_map}, name_or_path=place)
    except Exception as error:  # the code may raise anything
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"{subject} has code of its own that cannot be loaded: {reason}") from None
    return config, RemoteCode(files, classes[_MODEL])


def _gather(files: dict[str, bytes], module: str, place: str, revision: str | None) -> None:
    """Add a module, and those beside it that it imports."""
    if f"{module}.py" not in files:
        path = Path(cached_file(place, f"{module}.py", revision=revision) or f"{module}.py")
        files[f"{module}.py"] = path.read_bytes()
        for other in get_relative_imports(path):
            _gather(files, other, place, revision)


def _imported(files: dict[str, bytes], references: dict[str, str]) -> dict[str, Any]:
    """From a copy that is named for its content, so that what runs is what a checkpoint carries."""
    name = f"samestep_{_fingerprint(files)}"
    # Transformers copies the files into its cache, where another process could import half of one.
    with TemporaryDirectory() as scratch, locked(REMOTE_CODE_CACHE / name):
        (folder := Path(scratch, name)).mkdir()
        for file, content in files.items():
            (folder / file).write_bytes(content)
        return {key: get_class_from_dynamic_module(found, str(folder)) for key, found in references.items()}


def _fingerprint(files: dict[str, bytes]) -> str:
    return fingerprint_of([[name, xxhash.xxh3_128_hexdigest(files[name])] for name in sorted(files)])
