"""From a YAML file and overrides to a checked recipe."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, get_args

from pydantic import ValidationError

from samestep.config.bundled import recipes
from samestep.config.recipe import Recipe
from samestep.config.section import Section
from samestep.config.training import LENGTH_KEYS
from samestep.config.yaml_values import parse_yaml
from samestep.errors import InputError, suggestion

RecipeLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Recipe | None
Overrides: TypeAlias = Sequence[str] | Mapping[str, Any]

MAX_RECIPE_BYTES = 1 << 20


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
        path = _locate(os.fspath(recipe or "quickstart"))
        tree = {"run_dir": f"runs/{path.stem}", **_read(path)}

    changes = list(_parse(overrides))
    if any(_sets_length(key, value) for key, value in changes) and isinstance(tree.get("train"), dict):
        tree["train"] = {key: value for key, value in tree["train"].items() if key not in LENGTH_KEYS}
    for key, value in changes:
        _assign(tree, key, value)

    try:
        return Recipe.model_validate(_tidied(tree, Recipe))
    except ValidationError as error:
        raise InputError(_explain(error)) from None


def _locate(name: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    bundled = {entry.name: entry.path for entry in recipes() if entry.kind == "recipe"}
    if name in bundled:
        return bundled[name]
    raise InputError(f"{name} is neither a recipe file nor a bundled recipe.{suggestion(name, bundled)}")


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise InputError(f"{path}: over 1 MiB, so not a recipe. Data files go in data.train=[...].")
        tree = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path}: a recipe is a YAML mapping. `samestep recipes quickstart` prints one.")
    return tree


def _parse(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        yield from copy.deepcopy(dict(overrides)).items()
        return
    for word in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise InputError(f"{word}: an override is written key=value, as in optim.lr=3e-4.")
        yield key, parse_yaml(text, word)


def _sets_length(key: str, value: Any) -> bool:
    if key == "train" and isinstance(value, dict):
        return any(value.get(length) is not None for length in LENGTH_KEYS)
    return value is not None and key in [f"train.{length}" for length in LENGTH_KEYS]


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A mapping given for a section changes only the keys it names."""
    if isinstance(value, dict) and key in _sections(Recipe):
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


def keys_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, type[Section], str]]:
    """Every dotted key under `section`, with the section that declares it and its name there."""
    for name, field in section.model_fields.items():
        yield prefix + name, section, name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from keys_of(kind, f"{prefix}{name}.")


def _explain(error: ValidationError) -> str:
    known = [key for key, _, _ in keys_of(Recipe)]
    problems = error.errors()
    first = problems[0]
    names = [part for part in first["loc"] if isinstance(part, str)]

    if first["type"] == "extra_forbidden":
        key = ".".join(names)
        siblings = [other for other in known if other.rpartition(".")[0] == key.rpartition(".")[0]]
        namesakes = [other for other in known if other.endswith(f".{names[-1]}")]
        hint = suggestion(key, namesakes) or suggestion(key, siblings) or suggestion(key, known)
        return f"{key}: unknown key.{hint or ''.join(f' Did you mean {other}?' for other in namesakes[:1])}"

    # A union adds the name of each alternative to the location, and reports each apart.
    while names and ".".join(names) not in known:
        names.pop()
    related = [
        p for p in problems if [part for part in p["loc"] if isinstance(part, str)][: len(names)] == names
    ]
    reasons = dict.fromkeys(
        problem["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable")[0]
        for problem in related
    )
    found = "" if isinstance(first["input"], dict) else f", not {first['input']!r}"
    return f"{'.'.join(names) or 'recipe'}: {' or '.join(reasons)}{found}."
