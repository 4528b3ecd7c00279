"""The typed recipe, and how it is read."""

from samestep.config.bundled import recipes
from samestep.config.loading import Overrides, RecipeLike, load_recipe
from samestep.config.recipe import Recipe

__all__ = ["Overrides", "Recipe", "RecipeLike", "load_recipe", "recipes"]
