"""The recipes and layouts that ship with samestep."""

from dataclasses import dataclass
from pathlib import Path

from samestep.errors import InputError, suggestion

_FOLDERS = {"recipe": "configs", "layout": "accelerate_configs"}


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
