"""What training minimises: a file for each loss, and an entry in `_BUILT_IN`."""

from dataclasses import fields
from typing import Any

from samestep.config import Recipe
from samestep.errors import InputError
from samestep.objectives.base import Objective
from samestep.objectives.distill import Distillation
from samestep.objectives.dpo import Dpo
from samestep.objectives.lm import LanguageModeling

# Each is a dataclass whose fields are its keys in the recipe.
_BUILT_IN: dict[str, Any] = {"lm": LanguageModeling, "dpo": Dpo, "distill": Distillation}


def choose_objective(recipe: Recipe, own: Objective | None) -> Objective:
    """The caller's `own`, or else the recipe's."""
    if own is None:
        return _built_in(recipe)
    if not isinstance(own, Objective):
        raise InputError(
            f"objective: should be an instance of a subclass of samestep.Objective, not {own!r}."
        )
    if unused := recipe.objective.model_dump(exclude_defaults=True, exclude={"teacher"}):
        raise InputError(
            f"objective.{next(iter(unused))}: is for the built-in loss, and {type(own).__name__} takes its "
            "place. Unset the key."
        )
    return own


def _built_in(recipe: Recipe) -> Objective:
    keys, name, kind = recipe.objective, recipe.objective.name, recipe.data.kind
    if name == "dpo" and kind != "preference":
        raise InputError(f"data.kind: dpo needs pairs, not {kind}. Set data.kind=preference.")
    if name != "dpo" and kind == "preference":
        raise InputError(
            f"objective.name: {name} would learn the rejected replies too. Set objective.name=dpo or, to "
            "train on the chosen ones alone, data.kind=chat."
        )
    if name == "distill" and not keys.teacher:
        raise InputError("objective.teacher: distill needs one. Name a Hub id or a model folder.")
    if keys.variant == "ipo" and keys.label_smoothing:
        raise InputError("objective.label_smoothing: is not for ipo. Set it to 0.")

    taken = {field.name for field in fields(_BUILT_IN[name])}
    read = {"name", *taken, *(["teacher"] if name == "distill" else [])}
    if unused := keys.model_dump(exclude_defaults=True, exclude=read):
        raise InputError(
            f"objective.{next(iter(unused))}: has no effect, since objective.name is {name}. Unset the key, "
            "or name the loss that it is for."
        )
    return _BUILT_IN[name](**keys.model_dump(include=taken))
