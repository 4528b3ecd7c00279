"""From a YAML file and overrides to a checked recipe."""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from pydantic import ValidationError

from samestep.config.keys import SECTIONS, explain, keys_of
from samestep.config.recipe import Recipe
from samestep.config.recipe_files import Layer, read_recipe, resolved, with_bases
from samestep.config.section import Section
from samestep.config.training import ALTERNATIVES
from samestep.config.urls import refuse_urls
from samestep.config.yaml_values import parse_yaml
from samestep.errors import InputError

RecipeLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Recipe | None
Overrides: TypeAlias = Sequence[str] | Mapping[str, Any]

_FIELDS = {key: field for key, field, _ in keys_of(Recipe)}


def load_recipe(recipe: RecipeLike = None, overrides: Overrides = ()) -> Recipe:
    """Read and check a recipe.

    `recipe` is a YAML path, a bundled name, a mapping or a `Recipe`; None means `quickstart`.
    `overrides` are `"optim.lr=3e-4"` strings, or a mapping from dotted keys to values.
    """
    if isinstance(recipe, Recipe):
        top = Layer(None, recipe.model_dump())
    elif isinstance(recipe, Mapping):
        top = Layer(None, copy.deepcopy(dict(recipe)))
    else:
        top = read_recipe("quickstart" if recipe is None else os.fspath(recipe))
    layers = with_bases(top)
    tree = resolved(layers)
    if top.path:
        tree.setdefault("run_dir", f"runs/{top.path.stem}")

    changes = list(_parse(overrides))
    for section, names in ALTERNATIVES.items():
        if any(_sets_one(section, *change) for change in changes) and isinstance(tree.get(section), dict):
            tree[section] = {key: value for key, value in tree[section].items() if key not in names}
    for key, value in changes:
        _assign(tree, key, value)

    try:
        checked = Recipe.model_validate(_tidied(tree, Recipe))
    except ValidationError as error:
        raise InputError(_with_file(explain(error), layers, [key for key, _ in changes])) from None

    maybe_stored = isinstance(recipe, Mapping) and not changes and len(layers) == 1
    for phase in checked.by_phase().values():
        refuse_urls(phase, maybe_stored=maybe_stored)
    return checked


def _with_file(message: str, layers: list[Layer], overridden: list[str]) -> str:
    """Where there are several files, say which one set the key that the message opens with."""
    key = re.split(r"[ :]", message)[0]
    if len(layers) == 1 or any(f"{key}.".startswith(f"{other}.") for other in overridden):
        return message
    path = next((layer.path for layer in layers if layer.sets(key)), None)
    return f"{path}: {message}" if path else message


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


def _sets_one(section: str, key: str, value: Any) -> bool:
    """Of that section's alternatives."""
    if key == section and isinstance(value, dict):
        return any(value.get(name) is not None for name in ALTERNATIVES[section])
    return value is not None and key in [f"{section}.{name}" for name in ALTERNATIVES[section]]


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A mapping given for a section changes only the keys it names."""
    if isinstance(value, dict) and key in SECTIONS:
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
