"""Which checkpoints are pushed, and the storage that they take on the Hub."""

from collections.abc import Iterable
from itertools import pairwise

from samestep.config import Recipe
from samestep.config.services import Hub
from samestep.console import warn

FREE_BYTES = 100 * 10**9  # of private storage, on a free account


def is_due(hub: Hub, step: int, previous: int) -> bool:
    """Whether the checkpoint of `step` is pushed. `previous` is the step of the one before it, or 0."""
    return hub.checkpoints and (not hub.every or step // hub.every > previous // hub.every)


def warn_if_unmet(recipe: Recipe) -> None:
    hub, saved = recipe.hub, recipe.checkpoint.every
    if hub.repo_id and hub.checkpoints and hub.every and (not saved or hub.every % saved):
        warn(
            f"hub.every ({hub.every}) is no multiple of checkpoint.every ({saved}), and only checkpoints are "
            "pushed. Each push waits for the next checkpoint."
        )


def is_foreseeable(recipe: Recipe) -> bool:
    """Whether the recipe alone says how many checkpoints are pushed."""
    hub, saving = recipe.hub, recipe.checkpoint
    return not (hub.checkpoints and (saving.every_minutes or saving.keeps_best))


def storage(recipe: Recipe, saved: Iterable[int], model: int, shared: int) -> dict[str, int]:
    """Bytes on the Hub, for the checkpoints foreseen at the steps `saved`, of which the last ends the run.

    Each push adds `model` bytes. The Hub stores equal files once: the `shared` bytes that every push
    repeats, and the weights on main if the last checkpoint has a branch.
    """
    hub, steps = recipe.hub, sorted(saved)
    if not is_foreseeable(recipe) and (hub.every or hub.keep):  # then these keys give the most there can be
        steps = sorted({*range(0, steps[-1], hub.every or 1)[1:], steps[-1]})
    due = [is_due(hub, step, previous) for previous, step in pairwise([0, *steps])]

    pushed, main = sum(due), not due[-1]
    kept = min(pushed, hub.keep or pushed)
    held = kept + main
    most = max(held, min(pushed, kept + 1))  # the oldest goes only once the new one has arrived
    return {"model": model, "total": held * model + shared, "peak": most * model + shared}
