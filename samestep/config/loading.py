"""From a YAML file and overrides to a checked recipe."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from samestep.config.bundled import recipes
from samestep.config.keys import explain, keys_of
from samestep.config.recipe import Recipe
from samestep.config.section import Section
from samestep.config.training import LENGTH_KEYS
from samestep.config.urls import refuse_urls
from samestep.config.yaml_values import parse_yaml
from samestep.errors import InputError, suggestion
from samestep.files import user_path

RecipeLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Recipe | None
Overrides: TypeAlias = Sequence[str] | Mapping[str, Any]

MAX_RECIPE_BYTES = 1 << 20
_FIELDS = {key: field for key, field, _ in keys_of(Recipe)}


def load_recipe(recipe: RecipeLike = None, overrides: Overrides = ()) -> Recipe:
    """Read and check a recipe.

    `recipe` is a YAML path, a bundled name, a mapping or a `Recipe`; None means `quickstart`.
    `overrides` are `"optim.lr=3e-4"` strings, or a mapping from dotted keys to values.
    """
    if isinstance(recipe, Recipe):
        tree = recipe.model_dump()
    elif isinstance(recipe, Mapping):
        tree = copy.deepcopy(dict(recipe))
    else:
        path = _locate("quickstart" if recipe is None else os.fspath(recipe))
        tree = {"run_dir": f"runs/{path.stem}", **_read(path)}

    changes = list(_parse(overrides))
    if any(_sets_length(key, value) for key, value in changes) and isinstance(tree.get("train"), dict):
        tree["train"] = {key: value for key, value in tree["train"].items() if key not in LENGTH_KEYS}
    for key, value in changes:
        _assign(tree, key, value)

    try:
        checked = Recipe.model_validate(_tidied(tree, Recipe))
    except ValidationError as error:
        raise InputError(explain(error)) from None

    refuse_urls(checked, maybe_stored=isinstance(recipe, Mapping) and not changes)
    return checked


def _locate(name: str) -> Path:
    if os.path.isfile(path := user_path(name)):  # noqa: PTH113 (Path's raises on a name too long)
        return path
    if found := [entry.path for entry in recipes() if entry.name == name]:
        return found[0]

    bundled = [entry.name for entry in recipes() if entry.kind == "recipe"]
    hint = suggestion(path.stem, bundled) or " `samestep recipes` lists those."
    raise InputError(f"{name or 'an empty name'} is neither a recipe file nor a bundled recipe.{hint}")


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise InputError(f"{path}: over 1 MiB, so not a recipe. Data files go in data.train=[...].")
        tree = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path}: a recipe is a YAML mapping. `samestep recipes quickstart` prints one.")
    if "distributed_type" in tree:
        raise InputError(f"{path} is a layout, not a recipe. It goes to `accelerate launch --config_file`.")
    return tree


def _parse(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        yield from copy.deepcopy(dict(overrides)).items()
        return
    for word in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise InputError(f"{word}: an override is written key=value, as in optim.lr=3e-4.")
        if not text.strip():  # most often a shell variable that is not set
            raise InputError(f"{word} has no value. To unset the key, write {key}=null.")

        value = parse_yaml(text, word)
        # A commit such as 12e45 or a name such as 1.10 would not survive as a number.
        yield key, text.strip() if type(value) is float and _takes_text(key) else value


def _takes_text(key: str) -> bool:
    field = _FIELDS.get(key)
    return field is not None and field.annotation in (str, str | None)


def _sets_length(key: str, value: Any) -> bool:
    if key == "train" and isinstance(value, dict):
        return any(value.get(length) is not None for length in LENGTH_KEYS)
    return value is not None and key in [f"train.{length}" for length in LENGTH_KEYS]


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A mapping given for a section changes only the keys it names."""
    field = _FIELDS.get(key)
    if isinstance(value, dict) and field and isinstance(field.default, Section):
        for name, inner in value.items():
            _assign(tree, f"{key}.{name}", inner)
        return

    *parents, last = key.split(".")
    for depth, parent in enumerate(parents, start=1):
        if tree.get(parent) is None:
            tree[parent] = {}
        tree = tree[parent]
        if not isinstance(tree, dict):
            raise InputError(f"{key}: {'.'.join(parents[:depth])} has no keys of its own. Set it as a whole.")
    tree[last] = value


def _tidied(tree: Any, section: type[Section] | None = None) -> Any:
    """Paths become strings, and a section left blank takes its defaults."""
    if isinstance(tree, dict):
        inner = _sections(section) if section else {}
        return {
            key: _tidied(value, inner.get(key))
            for key, value in tree.items()
            if value is not None or key not in inner
        }
    if isinstance(tree, list | tuple):
        return [_tidied(value) for value in tree]
    return os.fspath(tree) if isinstance(tree, os.PathLike) else tree


def _sections(section: type[Section]) -> dict[str, type[Section]]:
    return {
        name: type(field.default)
        for name, field in section.model_fields.items()
        if isinstance(field.default, Section)
    }
