"""Train Hugging Face language models: the same optimizer step on every hardware layout.

The names in `__all__` are the public interface. Each loads on first use, so importing samestep is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.checkpoint.export import export
    from samestep.config import Recipe, load_recipe, recipes
    from samestep.convert.importing import import_checkpoint
    from samestep.data.prepare import prepare
    from samestep.data.tokenizers.training import train_tokenizer
    from samestep.errors import InputError, TrainingError
    from samestep.evaluation.compare import compare
    from samestep.evaluation.evaluate import evaluate
    from samestep.evaluation.own import EvalScorer
    from samestep.inference.generate import chat, generate
    from samestep.model.scores import Batch, Scores
    from samestep.objectives.base import Objective
    from samestep.planning.inspection import inspect
    from samestep.planning.plan import plan
    from samestep.planning.verify import verify
    from samestep.publishing.hub import push
    from samestep.publishing.plot import plot
    from samestep.training.trainer import Trainer, train

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "EvalScorer",
    "InputError",
    "Objective",
    "Recipe",
    "Scores",
    "Trainer",
    "TrainingError",
    "chat",
    "compare",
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
    "Batch": "model.scores",
    "EvalScorer": "evaluation.own",
    "InputError": "errors",
    "Objective": "objectives.base",
    "Recipe": "config",
    "Scores": "model.scores",
    "Trainer": "training.trainer",
    "TrainingError": "errors",
    "chat": "inference.generate",
    "compare": "evaluation.compare",
    "evaluate": "evaluation.evaluate",
    "export": "checkpoint.export",
    "generate": "inference.generate",
    "import_checkpoint": "convert.importing",
    "inspect": "planning.inspection",
    "load_recipe": "config",
    "plan": "planning.plan",
    "plot": "publishing.plot",
    "prepare": "data.prepare",
    "push": "publishing.hub",
    "recipes": "config",
    "train": "training.trainer",
    "train_tokenizer": "data.tokenizers.training",
    "verify": "planning.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    return getattr(import_module(f"samestep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
