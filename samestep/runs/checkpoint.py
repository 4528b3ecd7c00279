"""Reading a checkpoint, which does not know the layout that wrote it.

    index.json               the format version, the run's state, each tensor's shape and slices, checksums
    part-00000.safetensors   what one process wrote: "weight/NAME", "exp_avg/NAME" and so on
    stock/                   the model's config, generation config and tokenizer

A slice is a stretch of the flattened tensor. A tensor that lies whole in one part has its true shape there.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from samestep.errors import InputError
from samestep.runs.tensor_files import checksum_of

FORMAT_VERSION = 1
INDEX = "index.json"
STOCK = "stock"


class Damaged(Exception):
    """A checkpoint is not as it was written. The message says how."""


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoint_folders(parent: Path) -> dict[int, Path]:
    """By step, the newest first."""
    found = [path for path in parent.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and path.is_dir()]
    return dict(sorted(((int(path.name.removeprefix("step-")), path) for path in found), reverse=True))


def index_checksum(index: dict[str, Any]) -> str:
    content = {key: value for key, value in index.items() if key != "xxh3"}
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    index: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            index = json.loads((path / INDEX).read_bytes())
            version = int(index["format_version"])
        except FileNotFoundError:
            raise Damaged(f"{INDEX} is missing") from None
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{INDEX} cannot be read") from None

        if version > FORMAT_VERSION:
            raise InputError(f"{path}: checkpoint format {version} needs a newer samestep. Upgrade it.")
        if index.get("xxh3") != index_checksum(index):
            raise Damaged(f"{INDEX} fails its checksum")
        return cls(path, index)

    @property
    def state(self) -> dict[str, Any]:
        return self.index["state"]

    def damage(self, share: int = 0, shares: int = 1) -> str | None:
        """What is wrong with the files, or with one of several `shares` of them."""
        for name, expected in sorted(self.index["files"].items())[share::shares]:
            path = self.path / name
            if not path.is_file():
                return f"{name} is missing"
            if (size := path.stat().st_size) != expected["bytes"]:
                return f"{name} has {size:,} bytes, not {expected['bytes']:,}"
            if checksum_of(path) != expected:
                return f"{name} fails its checksum"
        return None

    def shape(self, name: str) -> tuple[int, ...] | None:
        entry = self.index["tensors"].get(name)
        return None if entry is None else tuple(entry["shape"])

    def weight(self, name: str) -> Tensor:
        pieces = [piece for _, piece in self._pieces(name, "weight", 0, math.inf)]
        return torch.cat(pieces).view(self.index["tensors"][name]["shape"])

    def read_into(self, target: Tensor, name: str, key: str, start: int) -> None:
        """Fill the flat `target` from the stretch of a tensor that begins at `start`."""
        filled = 0
        for first, piece in self._pieces(name, key, start, start + len(target)):
            target.narrow(0, first - start, len(piece)).copy_(piece)
            filled += len(piece)
        if filled != len(target):
            raise InputError(f"{self.path}: holds only part of {key}/{name}, so it is not of this model.")

    def _pieces(self, name: str, key: str, start: int, end: float) -> Iterator[tuple[int, Tensor]]:
        for stored in self.index["tensors"][name]["slices"]:
            first, last = max(start, stored["start"]), min(end, stored["start"] + stored["length"])
            if first < last:
                # Opened anew each time: a mapping that stays open counts as this process's memory.
                with safe_open(self.path / stored["file"], "pt") as file:
                    flat = file.get_tensor(f"{key}/{name}").view(-1)
                    yield first, flat[first - stored["start"] : last - stored["start"]]
