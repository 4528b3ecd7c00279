"""What training minimises: a file for each loss, and an entry in `_BUILT_IN`."""

from collections.abc import Callable

from samestep.config.training import Loss
from samestep.errors import InputError
from samestep.objectives.base import Objective
from samestep.objectives.lm import LanguageModeling

_BUILT_IN: dict[str, Callable[[Loss], Objective]] = {"lm": lambda keys: LanguageModeling(keys.z_loss)}


def choose_objective(keys: Loss, own: Objective | None) -> Objective:
    """The caller's `own`, or else the recipe's."""
    if own is None:
        return _BUILT_IN[keys.name](keys)
    if not isinstance(own, Objective):
        raise InputError(
            f"objective: should be an instance of a subclass of samestep.Objective, not {own!r}."
        )
    if unused := keys.model_dump(exclude_defaults=True):
        raise InputError(
            f"objective.{next(iter(unused))}: is for the built-in loss, and {type(own).__name__} takes its "
            "place. Unset the key."
        )
    return own
