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
from typing import Annotated, Any

import torch
import xxhash
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samestep.checkpoint.tensor_files import checksum_of
from samestep.errors import InputError, first_line

FORMAT_VERSION = 1
INDEX = "index.json"
STOCK = "stock"


class Damaged(InputError):
    """A checkpoint is not as it was written. The message says how."""


class _Entry(BaseModel):
    """What every index holds. A checksum shows that one is whole, but not that samestep wrote it."""

    model_config = ConfigDict(strict=True)


# No part of it starts with a dot, so it stays inside the checkpoint.
_FileName = Annotated[str, Field(pattern=r"^[^./\x00][^/\x00]*(/[^./\x00][^/\x00]*)*$", max_length=200)]
_Size = Annotated[NonNegativeInt, Field(lt=1 << 62)]


class _File(_Entry):
    bytes: _Size
    xxh3: str


class _Slice(_Entry):
    file: _FileName
    start: _Size
    length: _Size


class _Tensor(_Entry):
    shape: list[_Size]
    slices: list[_Slice]


class _Progress(_Entry):
    step: _Size


class _Identity(_Entry):
    tokenizer: str
    data: str
    base_model: dict[str, str | None] | None
    config: dict[str, Any] = Field(alias="model_config")


class _State(_Entry):
    recipe: dict[str, Any]
    identity: _Identity
    steps: _Size
    progress: _Progress


class _Index(_Entry):
    state: _State
    tensors: dict[str, _Tensor]
    files: dict[_FileName, _File]


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoint_folders(parent: Path) -> dict[int, Path]:
    """By step, the newest first."""
    found = [path for path in parent.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and path.is_dir()]
    return dict(sorted(((int(path.name.removeprefix("step-")), path) for path in found), reverse=True))


def index_checksum(index: dict[str, Any]) -> str:
    content = {key: value for key, value in index.items() if key != "xxh3"}
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _check(index: dict[str, Any]) -> None:
    try:
        checked = _Index.model_validate(index)
    except ValidationError as error:
        raise Damaged(f"{INDEX} has no valid {'.'.join(map(str, error.errors()[0]['loc']))}") from None

    for name, tensor in checked.tensors.items():
        ends = [0, *(piece.start + piece.length for piece in tensor.slices)]
        starts = [*(piece.start for piece in tensor.slices), math.prod(tensor.shape)]
        if ends != starts or any(piece.file not in checked.files for piece in tensor.slices):
            raise Damaged(f"the slices in {INDEX} do not make up {name}")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    index: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            index = json.loads((path / INDEX).read_bytes())
            version, checksum = int(index["format_version"]), index_checksum(index)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise Damaged(f"{INDEX} is missing") from None
        except OSError as error:  # no sign of damage, so an older checkpoint must not take its place
            raise InputError(f"{path / INDEX}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise Damaged(f"{INDEX} cannot be read") from None

        if version > FORMAT_VERSION:
            raise InputError(f"{path}: checkpoint format {version} needs a newer samestep. Upgrade it.")
        if index.get("xxh3") != checksum:
            raise Damaged(f"{INDEX} fails its checksum")
        _check(index)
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
        return torch.cat(pieces or [torch.empty(0)]).view(self.index["tensors"][name]["shape"])

    def read_into(self, target: Tensor, name: str, key: str, start: int) -> None:
        """Fill the flat `target` from the stretch of a tensor that begins at `start`."""
        filled = 0
        for first, piece in self._pieces(name, key, start, start + len(target)):
            target.narrow(0, first - start, len(piece)).copy_(piece)
            filled += len(piece)
        if filled != len(target):
            raise InputError(f"{self.path}: holds only part of {key}/{name}, so it is not of this model.")

    def _pieces(self, name: str, key: str, start: int, end: float) -> Iterator[tuple[int, Tensor]]:
        if name not in self.index["tensors"]:
            raise InputError(f"{self.path}: holds no {name}, so it is not of this model.")
        for stored in self.index["tensors"][name]["slices"]:
            first, last = max(start, stored["start"]), min(end, stored["start"] + stored["length"])
            if first < last:
                # Opened anew each time: a mapping that stays open counts as this process's memory.
                path = self.path / stored["file"]
                try:
                    with safe_open(path, "pt") as file:
                        flat = file.get_tensor(f"{key}/{name}").view(-1)
                        if len(flat) != stored["length"]:
                            raise InputError(f"{path}: {key}/{name} is not as long as {INDEX} says.")
                        yield first, flat[first - stored["start"] : last - stored["start"]]
                except SafetensorError as error:
                    raise InputError(f"{path}: cannot read {key}/{name} ({first_line(error)}).") from None
