"""Finding and reading a recipe's file, bundled or the user's, and the files that it extends."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.config.keys import SECTIONS
from samestep.config.training import ALTERNATIVES
from samestep.config.yaml_values import parse_yaml
from samestep.errors import InputError, suggestion
from samestep.files import refuse_url, user_path

_FOLDERS = {"recipe": "configs", "layout": "accelerate_configs"}

MAX_RECIPE_BYTES = 1 << 20


@dataclass(frozen=True)
class Bundled:
    name: str
    kind: str  # recipe or layout
    path: Path

    @property
    def summary(self) -> str:
        """The file's opening comment line."""
        return self.path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")


def recipes(name: str | None = None) -> list[Bundled]:
    """The bundled recipes and layouts, or just the one called `name`."""
    package = Path(__file__).resolve().parents[1]
    root = package / "bundled" if (package / "bundled").is_dir() else package.parent  # a wheel, or a clone
    found = [
        Bundled(path.stem, kind, path)
        for kind, folder in _FOLDERS.items()
        for path in sorted((root / folder).glob("*.yaml"))
    ]
    if name is None:
        return found

    if chosen := [entry for entry in found if entry.name == name]:
        return chosen
    hint = suggestion(name, (entry.name for entry in found))
    raise InputError(f"no bundled recipe or layout is called {name}.{hint} `samestep recipes` lists them.")


@dataclass(frozen=True)
class Layer:
    """The keys of one file, or of a mapping that has none."""

    path: Path | None
    tree: dict[str, Any]

    def sets(self, key: str) -> bool:
        tree: Any = self.tree
        for name in key.split("."):
            if not isinstance(tree, dict):
                return isinstance(tree, list)
            if name not in tree:
                return False
            tree = tree[name]
        return True


def read_recipe(name: str) -> Layer:
    path = _file(user_path(name)) or _bundled(name)
    return Layer(path, _read(path))


def with_bases(top: Layer) -> list[Layer]:
    """`top`, then the recipe that it extends, and so on."""
    layers = [top]
    while (name := layers[-1].tree.get("extends")) is not None:
        path = _base(name, layers[-1].path)
        if any(layer.path and layer.path.samefile(path) for layer in layers):
            circle = " extends ".join(str(layer.path) for layer in layers if layer.path)
            raise InputError(f"extends: goes in a circle, as {circle} extends {path}. Remove one of them.")
        layers.append(Layer(path, _read(path)))
    return layers


def resolved(layers: list[Layer]) -> dict[str, Any]:
    """One tree, in which each layer's keys override those of the layers after it."""
    tree: dict[str, Any] = {}
    for layer in reversed(layers):
        tree.pop("run_dir", None)  # or an experiment would resume the run of its base
        tree = _merged(tree, layer.tree, "")
    tree.pop("extends", None)
    return tree


def _merged(base: dict[str, Any], own: dict[str, Any], section: str) -> dict[str, Any]:
    tree = dict(base)
    if any(own.get(key) is not None for key in ALTERNATIVES.get(section, ())):
        tree = {key: value for key, value in tree.items() if key not in ALTERNATIVES[section]}
    if section == "model" and "config" in own and _model_of(base | own) != _model_of(base):
        tree.pop("config", None)

    for name, value in own.items():
        key = f"{section}.{name}".removeprefix(".")
        by_key = key in (*SECTIONS, "model.config") and isinstance(tree.get(name), dict)
        tree[name] = _merged(tree[name], value, key) if by_key and isinstance(value, dict) else value
    if section == "model" and "config" in own and own["config"] is None:
        del tree["config"]
    return tree


def _model_of(model: dict[str, Any]) -> Any:
    return model.get("pretrained") or model.get("arch", "gpt2")


def _base(name: Any, child: Path | None) -> Path:
    key = f"{child}: extends" if child else "extends"
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"{key}: should be one file or bundled name, as in `extends: base.yaml`.")

    refuse_url(name := os.fspath(name), key)
    beside = (child.resolve().parent if child.is_symlink() else child.parent) if child else Path()
    path = beside / user_path(name)
    try:
        return _file(path) or _bundled(name)
    except InputError as error:
        raise InputError(f"{key}: {error} No file is at {path}.") from None


def _file(path: Path) -> Path | None:
    return path if os.path.isfile(path) else None  # noqa: PTH113 (Path's raises on a name too long)


def _bundled(name: str) -> Path:
    if found := [entry.path for entry in recipes() if entry.name == name]:
        return found[0]

    bundled = [entry.name for entry in recipes() if entry.kind == "recipe"]
    hint = suggestion(Path(name).stem, bundled) or " `samestep recipes` lists those."
    raise InputError(f"{name or 'an empty name'} is neither a recipe file nor a bundled recipe.{hint}")


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise InputError(f"{path}: over 1 MiB, so not a recipe. Data files go in data.train=[...].")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None

    tree = parse_yaml(content, str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path}: a recipe is a YAML mapping. `samestep recipes quickstart` prints one.")
    if "distributed_type" in tree:
        raise InputError(f"{path} is a layout, not a recipe. It goes to `accelerate launch --config_file`.")
    # A section whose keys are all commented out must not undo those of the base.
    return parse_yaml(content, str(path), keep_blanks=False) if tree.get("extends") else tree
