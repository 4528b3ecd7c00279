"""Plain text among a recipe's conversations. Each kind is opened by itself, and their rows are mixed."""

from collections.abc import Sequence
from typing import TypeVar

from samestep.config import Recipe
from samestep.config.data import Data, Source
from samestep.data.sources import source_names
from samestep.errors import InputError

Opened = TypeVar("Opened")


def apart(recipe: Recipe) -> tuple[Recipe, Recipe]:
    """The recipe with only its conversations, and with only its text."""
    data = recipe.data
    if data.kind == "preference" and any(source.kind for source in [*data.train, *data.val]):
        raise InputError(
            "data: a source of the kind text has no pairs. Leave it out; objective.sft_weight and a higher "
            "objective.beta keep the model near its start."
        )

    def only(kind: str | None) -> Recipe:
        keys = {"train": _of_kind(data.train, kind), "val": _of_kind(data.val, kind)}
        tail = {"val_fraction": 0.0} if data.val else {}
        return recipe.model_copy(update={"data": data.model_copy(update=keys | tail)})

    return only(None), only("text")


def together(data: Data, chats: Sequence[Opened], texts: Sequence[Opened]) -> list[Opened]:
    """In the order of `data.train`."""
    waiting = {None: iter(chats), "text": iter(texts)}
    return [next(waiting[source.kind]) for source in data.train]


def rows_per_epoch(data: Data, sizes: Sequence[int], weights: Sequence[float] | None) -> int:
    """Text that is mixed in by weight may be far larger than the conversations, so they set the epoch."""
    chats = [index for index, source in enumerate(data.train) if not source.kind]
    if data.kind == "text" or not weights or len(chats) in (0, len(sizes)):
        return sum(sizes)
    return round(sum(sizes[index] for index in chats) * sum(weights) / sum(weights[i] for i in chats))


def _of_kind(sources: Sequence[Source], kind: str | None) -> list[Source]:
    """Named as among all the sources. Text without a weight would be joined into one run."""
    if not any(source.kind for source in sources):
        return [] if kind else list(sources)
    return [
        source.model_copy(update={"weight": source.weight or 1, **({"name": name} if source.path else {})})
        for source, name in zip(sources, source_names(sources), strict=True)
        if source.kind == kind
    ]
