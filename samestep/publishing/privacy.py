"""Keeping tokens and this machine's paths out of what is published."""

import json
import os
import re
from pathlib import Path, PurePath
from typing import Any

from samestep.checkpoint.run_folder import Line, RunFolder
from samestep.config import Recipe
from samestep.files import cache_folder, is_url, user_path

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_WORD_START = r"(?<![^\s\"'`(\[=,])"
_FOLDERS_OF_A_PATH = re.compile(_WORD_START + r"(?:(?:~|\.\.?)/(?:[^\s/]+/)*|/(?:[^\s/]+/)+)(?=[^\s/])")

_NOT_THE_EXPERIMENT = {"run_dir", "hub", "wandb", "tensorboard"}
_CREDENTIAL_KEYS = {"token", "use_auth_token", "hf_token", "hub_token"}
_PATH_KEY = re.compile(r"(^|_)(path|file|dir|folder)$")
_VOCABULARY_KEY = re.compile(r"_tokens?(_decoder)?$|^chat_template$")


def is_hub_id(name: str, run: RunFolder) -> bool:
    """Whether a model or tokenizer was named by its Hub id. `runs/base` has that shape too."""
    # The run may have been started from another folder than this one, most likely one above it.
    starts = [Path(), *run.path.absolute().parents]
    return bool(_HUB_ID.fullmatch(name)) and not any(os.path.exists(start / name) for start in starts)  # noqa: PTH110


def last_name(path: str) -> str:
    """All that is published of a path."""
    return PurePath(path).name or "."


def without_tokens(text: str) -> str:
    from huggingface_hub import get_token

    # A made-up token, as a mirror accepts, may be an ordinary word.
    if (token := get_token()) and len(token) >= 12:
        text = text.replace(token, "hf_***")
    return _HUB_TOKEN.sub("hf_***", text)


def without_folders(text: str, paths: list[str]) -> str:
    """Cut each path in a line of prose to its last name.

    Relative paths, and those with spaces, cannot be told from prose unless they begin as one of `paths` does.
    """
    known = [user_path(path) for path in paths if not is_url(path)] + [cache_folder(), Path.cwd() / "_"]
    spellings = {form for path in known for form in (path, path.absolute(), path.resolve())}
    folders = {str(folder) for path in spellings for folder in [path, *path.parents] if folder.name}
    starts = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
    text = re.sub(rf"{_WORD_START}(?:{starts})/(?:[^\s/]+/)*(?=[^\s/])", "", text)
    return _FOLDERS_OF_A_PATH.sub("", text)


def local_paths(recipe: Recipe, run: RunFolder) -> list[str]:
    models = recipe.tokenizer, recipe.model.pretrained, recipe.objective.teacher, recipe.tuning.adapter
    names = [name for name in models if name and not is_hub_id(name, run)]
    phases = [phase.data for phase in recipe.by_phase().values()]
    sources = [source.path for data in phases for source in (*data.train, *data.val) if source.path]
    return [str(run.path), recipe.run_dir, *names, *sources, *([recipe.fork.run] if recipe.fork else [])]


def public_line(line: Line, paths: list[str]) -> Line:
    """A validation source without a name of its own may be known by its path."""
    return {_public_key(key, paths) if "/" in key else key: value for key, value in line.items()}


def _public_key(key: str, paths: list[str]) -> str:
    score, _, source = key.partition("/")
    return f"{score}/{without_folders(source, paths)}" if "/" in source and score != "tasks" else key


def public_name(name: str, run: RunFolder) -> str:
    return name if is_hub_id(name, run) else last_name(name)


def public_recipe(recipe: Recipe, run: RunFolder) -> dict[str, Any]:
    tree = recipe.model_dump(mode="json", exclude=_NOT_THE_EXPERIMENT, exclude_none=True)
    tree["model"]["config"] = public_settings(tree["model"]["config"], run)
    tree["optim"].setdefault("clip", None)  # left out, it would mean the default
    sources = [*tree["data"]["train"], *tree["data"]["val"]]
    sources += [source for phase in tree["phases"] for source in phase["data"].get("train", [])]
    tree["checkpoint"].pop("mirror", None)

    models = [(tree, "tokenizer"), (tree["model"], "pretrained"), (tree["objective"], "teacher")]
    for section, key in [*models, *((source, "hub") for source in sources)]:
        if key in section:
            section[key] = public_name(section[key], run)
    for section, key in [
        (tree["tuning"], "adapter"),
        (tree["eval"], "hellaswag"),
        (tree["eval"], "task_folder"),
        (tree.get("fork", {}), "run"),
        *((source, "path") for source in sources),
    ]:
        if isinstance(section.get(key), str):
            section[key] = last_name(section[key])

    chat = tree["data"]["chat"]
    if "template" in chat and "{" not in chat["template"]:
        chat["template"] = public_name(chat["template"], run)
    return tree


def public_settings(settings: Any, run: RunFolder) -> Any:
    """A library's JSON settings without credentials, and without the places that files were loaded from."""
    if isinstance(settings, list):
        return [public_settings(value, run) for value in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        key: value if _VOCABULARY_KEY.search(key) else public_settings(value, run)
        for key, value in settings.items()
        if not _is_private(key, value, run)
    }


def _is_private(key: str, value: Any, run: RunFolder) -> bool:
    if key in _CREDENTIAL_KEYS:
        return True
    if not isinstance(value, str) or not value or _VOCABULARY_KEY.search(key):
        return False
    if _PATH_KEY.search(key):
        return not (key.endswith("name_or_path") and is_hub_id(value, run))
    return bool(_FOLDERS_OF_A_PATH.match(value))


def public_content(file: Path, run: RunFolder) -> Path | bytes:
    """What to upload for one file of a model folder: the file itself, or a cleaned copy."""
    if file.name.endswith("config.json") or file.name == "special_tokens_map.json":
        settings = public_settings(json.loads(file.read_bytes()), run)
        return without_tokens(json.dumps(settings, indent=2) + "\n").encode()
    if file.suffix == ".model":
        return _without_training_files(file)
    return file


def _without_training_files(file: Path) -> Path | bytes:
    """SentencePiece records in a model which files it was trained on, and where it was written."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(file.read_bytes())
    except DecodeError:  # tiktoken's ranks go by the same name
        return file

    for field in ("input", "model_prefix", "seed_sentencepieces_file"):
        if field in model.trainer_spec.DESCRIPTOR.fields_by_name:
            model.trainer_spec.ClearField(field)
    for rules in (model.normalizer_spec, model.denormalizer_spec):
        if rules.normalization_rule_tsv:
            rules.ClearField("normalization_rule_tsv")
    return model.SerializeToString()
