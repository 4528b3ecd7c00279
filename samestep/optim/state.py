"""An optimizer's free-form state as JSON and tensors, with no pickle.

A number, string or null stands for itself. Anything else is an object whose first key says what it is:

    {"dict": [[KEY, VALUE], ...]}, {"list": [...]}, {"tuple": [...]}, {"deque": [...], "maxlen": N}
    {"scalar": 3.0, "dtype": "float32"}   a tensor of one number, nested as deep as it has dimensions
    {"sliced": "exp_avg"}                 a tensor with the parameter's shape, which is cut as that is
    {"blocks": "scales", "size": 256}     a row for each block of that many numbers that the slice touches
    {"whole": "row_var"}                  any other tensor
"""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Unpackable(TypeError):
    """The message names the value."""


@dataclass(frozen=True)
class PerBlock:
    """Blocks are counted from the start of the whole flattened parameter, so two slices may share one."""

    values: Tensor
    size: int


@dataclass(frozen=True)
class Packed:
    tree: Any
    tensors: dict[str, Tensor]  # by the keys in the tree; views, not copies
    scalars: frozenset[str] = frozenset()  # the keys that they would have


def pack(state: Any, like: Tensor | None = None, counters: Collection[str] = ()) -> Packed:
    """`like` is the parameter that it belongs to."""
    tensors, scalars = {}, set()

    def tree_of(value: Any, path: tuple[Any, ...]) -> Any:
        key = ".".join(map(str, path))
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case PerBlock():
                tensors[key] = value.values
                return {"blocks": key, "size": value.size}
            case dict():
                return {"dict": [[tree_of(k, path), tree_of(v, (*path, k))] for k, v in value.items()]}
            case list() | tuple() | deque():
                items = [tree_of(item, (*path, index)) for index, item in enumerate(value)]
                if isinstance(value, deque):
                    return {"deque": items, "maxlen": value.maxlen}
                return {"list" if isinstance(value, list) else "tuple": items}
            case Tensor() if not isinstance(value, nn.Parameter):
                sliced = like is not None and value.shape == like.shape and key not in counters
                if value.numel() == 1 and not sliced:
                    scalars.add(key)
                    return {"scalar": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
                while key in tensors or key == "weight":
                    key += "_"
                tensors[key] = value.detach()
                return {"sliced" if sliced else "whole": key}
        raise Unpackable(f"{key}, a {type(value).__name__}")

    return Packed(tree_of(state, ()), tensors, frozenset(scalars))


def unpack(tree: Any, read: Callable[[str, int], Tensor], device: torch.device, key: Any = None) -> Any:
    """`read` gives a tensor from its key, and the numbers that each of its own is for: 0 if it is whole."""
    match tree:
        case {"dict": items}:
            return {unpack(k, read, device): unpack(v, read, device, k) for k, v in items}
        case {"list": items}:
            return [unpack(item, read, device) for item in items]
        case {"tuple": items}:
            return tuple(unpack(item, read, device) for item in items)
        case {"deque": items, "maxlen": most}:
            return deque((unpack(item, read, device) for item in items), most)
        case {"scalar": value, "dtype": dtype}:  # torch leaves its count of steps on the host
            place = "cpu" if str(key).endswith("step") else device
            return torch.tensor(value, dtype=getattr(torch, dtype), device=place)
        case {"blocks": name, "size": int(size)} if size > 1:
            return PerBlock(read(name, size).to(device), size)
        case {"sliced": name} | {"whole": name}:
            return read(name, "sliced" in tree).to(device)
    return tree
