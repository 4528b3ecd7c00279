"""Train Hugging Face language models: the same optimizer step on every hardware layout.

The names in `__all__` are the public interface. Each loads on first use, so importing samestep is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.config import Recipe, load_recipe, recipes
    from samestep.errors import InputError

__version__ = "0.1.0"
__all__ = ["InputError", "Recipe", "load_recipe", "recipes"]

_HOMES = {
    "InputError": "errors",
    "Recipe": "config",
    "load_recipe": "config",
    "recipes": "config",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    return getattr(import_module(f"samestep.{_HOMES[name]}"), name)
