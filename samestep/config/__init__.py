"""The typed recipe, and how it is read."""

from samestep.config.loading import Overrides, RecipeLike, load_recipe
from samestep.config.recipe import Recipe
from samestep.config.recipe_files import recipes

__all__ = ["Overrides", "Recipe", "RecipeLike", "load_recipe", "recipes"]
