"""From the tensors in a model's files to those that it holds, by Transformers' own rules, one at a time.

Most mixtures of experts, for one, store each expert apart and hold a layer's experts as one tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from samestep.model.transformers_internals import convert, names_when_loaded


class Stored(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def converted(stored: dict[str, Stored], meta_model: PreTrainedModel) -> dict[str, Stored] | None:
    """`stored`, under the model's names and in its shapes. Nothing is read yet.

    None where only `from_pretrained` can do it: the rules are no public interface, and may move.
    """
    try:
        found, conversions = _sorted_out(stored, meta_model)
        for conversion in conversions:
            blanks = conversion.apply(lambda source: torch.empty(source.shape, device="meta"))
            found |= {
                name: Stored(tuple(t.shape), partial(conversion.read, name)) for name, t in blanks.items()
            }
    except (ImportError, AttributeError, TypeError, ValueError, RuntimeError):
        return None
    return found


@dataclass(frozen=True)
class _Conversion:
    """One use of a converter: the stored tensors that together make one or more of the model's."""

    converter: Any
    meta_model: PreTrainedModel
    first_name: str  # of the tensors that it makes
    sources: list[tuple[str, str, Stored]]  # each with its key, and the converter's pattern that this matches

    def read(self, name: str) -> Tensor:
        return self.apply(lambda source: source.read())[name].contiguous()

    def apply(self, value_of: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
        sources = [(key, pattern, value_of(source)) for key, pattern, source in self.sources]
        return convert(self.converter, self.meta_model, self.first_name, sources)


def _sorted_out(
    stored: dict[str, Stored], meta_model: PreTrainedModel
) -> tuple[dict[str, Stored], list[_Conversion]]:
    """The tensors that need at most a new name, and the conversions of the rest."""
    held = meta_model.state_dict()
    renamed: dict[str, Stored] = {}
    conversions: dict[str, _Conversion] = {}
    for key, name, converter, pattern in names_when_loaded(list(stored), meta_model):
        if name not in held:
            renamed.setdefault(key, stored[key])
        elif pattern is None:
            renamed.setdefault(name, stored[key])
        else:
            conversion = conversions.setdefault(name, _Conversion(converter, meta_model, name, []))
            conversion.sources.append((key, pattern, stored[key]))
    return renamed, list(conversions.values())
