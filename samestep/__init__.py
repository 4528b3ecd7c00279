"""Train Hugging Face language models: the same optimizer step on every hardware layout.

The names in `__all__` are the public interface. Each loads on first use, so importing samestep is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.config import Recipe, load_recipe, recipes
    from samestep.data.inspection import inspect
    from samestep.data.prepare import prepare
    from samestep.data.tokenizers.training import train_tokenizer
    from samestep.errors import InputError, TrainingError
    from samestep.evaluation.evaluate import evaluate
    from samestep.evaluation.generate import chat, generate
    from samestep.publishing.hub import push
    from samestep.publishing.importing import import_checkpoint
    from samestep.publishing.plot import plot
    from samestep.runs.export import export
    from samestep.training.plan import plan
    from samestep.training.run import train
    from samestep.training.verify import verify

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Recipe",
    "TrainingError",
    "chat",
    "evaluate",
    "export",
    "generate",
    "import_checkpoint",
    "inspect",
    "load_recipe",
    "plan",
    "plot",
    "prepare",
    "push",
    "recipes",
    "train",
    "train_tokenizer",
    "verify",
]

_HOMES = {
    "InputError": "errors",
    "Recipe": "config",
    "TrainingError": "errors",
    "chat": "evaluation.generate",
    "evaluate": "evaluation.evaluate",
    "export": "runs.export",
    "generate": "evaluation.generate",
    "import_checkpoint": "publishing.importing",
    "inspect": "data.inspection",
    "load_recipe": "config",
    "plan": "training.plan",
    "plot": "publishing.plot",
    "prepare": "data.prepare",
    "push": "publishing.hub",
    "recipes": "config",
    "train": "training.run",
    "train_tokenizer": "data.tokenizers.training",
    "verify": "training.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    return getattr(import_module(f"samestep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
