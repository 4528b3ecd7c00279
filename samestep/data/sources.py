"""What a list of sources means, for text and chat alike."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from samestep.config.data import Source
from samestep.files import is_url


def source_names(sources: Sequence[Source]) -> list[str]:
    """A short label for each source, with no folder in it, and no two alike."""
    names: list[str] = []
    seen: Counter[str] = Counter()
    for source in sources:
        name = stem = _label(source)
        while name in names:
            seen[stem] += 1
            name = f"{stem}-{seen[stem] + 1}"
        names.append(name)
    return names


def source_weights(sources: Sequence[Source]) -> list[float] | None:
    """None if no source has a weight. Otherwise a source without one weighs 1."""
    if all(source.weight is None for source in sources):
        return None
    return [source.weight or 1 for source in sources]


def _label(source: Source) -> str:
    if source.hub:
        return source.hub.rpartition("/")[2]
    if source.name:
        return source.name
    path = source.path or ""
    parts = Path("/", path.partition("://")[2]).parts if is_url(path) else Path(path).resolve().parts
    plain = [part for part in parts if not set(part) & set("*?[")]
    return plain[-1].strip("./").partition(".")[0] or "data"
