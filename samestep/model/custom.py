"""A model class from outside Transformers, which may be little more than a constructor and a `forward`."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.utils import ModelOutput

from samestep.console import warn
from samestep.errors import InputError
from samestep.model.transformers_internals import apply_init_rules, declared_ties, is_native


def is_custom(model: PreTrainedModel) -> bool:
    return not is_native(type(model))


def complete(model: PreTrainedModel) -> None:
    """Give one model what all of Transformers' own have. Its class, and what it computes, stay."""
    parameters = inspect.signature(model.forward).parameters
    model.register_forward_pre_hook(partial(_fit_arguments, dict(parameters)), with_kwargs=True)
    model.register_forward_hook(_Outputs(), with_kwargs=True)

    rows = model.config.get_text_config().vocab_size
    layers = list(model.named_modules())
    tables = [name for name, m in layers if isinstance(m, nn.Embedding) and m.num_embeddings >= rows]
    heads = [name for name, m in layers if isinstance(m, nn.Linear) and m.out_features >= rows]
    exact = [name for name in [*tables, *heads] if len(model.get_submodule(name).weight) == rows]
    try:
        model.get_input_embeddings()
    except NotImplementedError:
        if not (table := next((name for name in [*exact, *tables] if name in tables), None)):
            raise InputError(
                f"model: {type(model).__name__} has no nn.Embedding of config.vocab_size ({rows:,}) rows. "
                "Size its embedding by that key, or define get_input_embeddings."
            ) from None
        model.get_input_embeddings = partial(model.get_submodule, table)

    if model.get_output_embeddings() is None:
        head = next((name for name in reversed(exact) if name in heads), None)
        # With no layer for it, the head is a product with the embedding's weight.
        model.get_output_embeddings = (
            partial(model.get_submodule, head) if head else model.get_input_embeddings
        )


def warn_if_unloadable(meta_model: PreTrainedModel) -> None:
    """Say now what `from_pretrained` would get wrong of the export. Uses the meta model up."""
    kind = type(meta_model).__name__
    if declared_ties(meta_model) is None:
        warn(
            f"{kind} never calls self.post_init(), so Transformers' from_pretrained cannot load its export. "
            "Call it at the end of __init__."
        )
    elif lost := _lost_buffers(meta_model):
        warn(
            f"Transformers' from_pretrained leaves {lost[0]} of a {kind} unset, so there the export would "
            "give other logits. Make that buffer persistent, or fill it in _init_weights."
        )


def _lost_buffers(model: PreTrainedModel) -> list[str]:
    """Those that no file holds, and that no rule makes again."""
    stored = model.state_dict().keys()
    meant = {name: buffer.clone() for name, buffer in model.named_buffers() if name not in stored}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for name in meant:
            buffer = model.get_buffer(name)
            buffer.data = torch.zeros_like(buffer)
        for inner in model.modules():
            for module in inner.modules() if isinstance(inner, PreTrainedModel) else ():
                apply_init_rules(inner, module)
    return [name for name, value in meant.items() if not torch.allclose(model.get_buffer(name), value)]


def _fit_arguments(
    accepted: dict[str, inspect.Parameter], _: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Leaving out positions or a mask is safe: a model that ignores them is found not to isolate examples."""
    kwargs = dict(kwargs)
    first = next(iter(accepted.values()))
    if "input_ids" in kwargs and "input_ids" not in accepted and first.kind is first.POSITIONAL_OR_KEYWORD:
        kwargs[first.name] = kwargs.pop("input_ids")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        return args, kwargs
    return args, {key: value for key, value in kwargs.items() if key in accepted}


class _Outputs:
    """Turns what a `forward` returns, be it a tensor, a tuple or a mapping, into a `CausalLMOutput`."""

    def __init__(self) -> None:
        self._key: Any = None  # found in the first call: later, the chunked loss may stand in for the logits

    def __call__(self, model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        parts: dict[Any, Any]
        if isinstance(output, tuple | list):
            parts = dict(enumerate(output))
        elif isinstance(output, Tensor):
            parts = {"logits": output}
        else:
            parts = output if isinstance(output, dict) else getattr(output, "__dict__", {})
        tensors = {key: part for key, part in parts.items() if isinstance(part, Tensor)}

        if self._key is None:
            shape = next(given for given in [*args, *kwargs.values()] if isinstance(given, Tensor)).shape[:2]
            fitting = [key for key, part in tensors.items() if part.ndim == 3 and part.shape[:2] == shape]
            if not fitting:
                raise InputError(
                    f"model: {type(model).__name__}.forward should return logits for every position, "
                    "[rows, length, vocab_size], when it is given no labels."
                )
            self._key = "logits" if "logits" in fitting else fitting[0]
        if isinstance(output, ModelOutput) and self._key == "logits":
            return output

        if "labels" in kwargs:  # a loss may have moved the logits along
            logits = next(part for part in tensors.values() if part.ndim == 3)
        else:
            logits = tensors[self._key]
        losses = (part for part in tensors.values() if part is not logits and not part.ndim)
        return CausalLMOutput(loss=next(losses, None), logits=logits)
