"""Reading a checkpoint, which does not know the layout that wrote it.

    index.json               the format version, the run's state, each tensor's shape and slices, checksums
    part-00000.safetensors   what one process wrote: "weight/NAME", "exp_avg/NAME" and so on
    stock/                   the model's config, generation config and tokenizer

A slice is a stretch of the flattened tensor. A tensor that lies whole in one part has its true shape there.
Each tensor's `state`, and the index's `optimizer`, which belongs to no tensor, are trees of `optim/state.py`.
Format 1 had neither: all of a part's keys were sliced, and Adam's count was the run's `updates`.
An index may list `buffers`, such as routing biases. Each lies whole in the first part, as "buffer/NAME".
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from samestep.optim.state import unpack

FORMAT_VERSION = 2
INDEX = "index.json"
STOCK = "stock"
BUFFER = "buffer"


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
    buffers: list[str] = []


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def part_name(rank: int) -> str:
    return f"part-{rank:05d}.safetensors"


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

    @property
    def buffers(self) -> list[str]:
        return self.index.get("buffers", [])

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

    def buffer(self, name: str, initial: Tensor) -> Tensor:
        """As it was saved. One that the checkpoint does not hold still had its `initial` value."""
        if name not in self.buffers:
            return initial
        if (found := self._read(part_name(0), f"{BUFFER}/{name}")).shape != initial.shape:
            raise InputError(f"{self.path}: its {name} has another shape, so it is not of this model.")
        return found.to(initial.dtype, copy=True)

    def stretch(self, name: str, key: str, start: int, like: Tensor) -> Tensor:
        """As many numbers as `like` has, from `start` on, with its shape and on its device."""
        found, filled = None, 0
        for first, piece in self._pieces(name, key, start, start + like.numel()):
            found = like.new_empty(like.numel(), dtype=piece.dtype) if found is None else found
            found.narrow(0, first - start, len(piece)).copy_(piece)
            filled += len(piece)
        if found is None or filled != like.numel():
            raise InputError(f"{self.path}: holds only part of {key}/{name}, so it is not of this model.")
        return found.view(like.shape)

    def optimizer_state(self, name: str, start: int, like: Tensor) -> dict[Any, Any]:
        """Of the stretch of a parameter that `like` holds, from `start` on."""
        if not like.numel():
            return {}
        entry = self.index["tensors"][name]
        file = entry["slices"][0]["file"]

        def read(key: str, block: int) -> Tensor:
            if block > 1:
                return self._blocks(name, key, start // block, -(-(start + like.numel()) // block), block)
            return (
                self.stretch(name, key, start, like) if block else self._read(file, f"{key}/{name}").clone()
            )

        tree = entry.get("state") if self.index["format_version"] > 1 else self._state_in_format_1(name, file)
        return self._unpacked(tree, read, like.device)

    def shared_optimizer_state(self, device: torch.device) -> dict[Any, Any]:
        tree = self.index.get("optimizer", {"dict": []})
        return self._unpacked(tree, lambda key, _: self._read(part_name(0), f"{key}/").clone(), device)

    def _unpacked(
        self, tree: Any, read: Callable[[str, int], Tensor], device: torch.device
    ) -> dict[Any, Any]:
        try:
            return dict(unpack(tree, read, device))
        except InputError:
            raise
        except (TypeError, ValueError, AttributeError, RecursionError):
            raise InputError(f"{self.path}: the optimizer's state in {INDEX} cannot be read.") from None

    def _state_in_format_1(self, name: str, file: str) -> dict[str, Any]:
        with self._opened(file, name) as part:
            is_muon = f"momentum/{name}" in part.keys()  # noqa: SIM118 (it is no dict)
        if is_muon:
            return {"dict": [["momentum", {"sliced": "momentum"}]]}
        moments = [[key, {"sliced": key}] for key in ("exp_avg", "exp_avg_sq")]
        return {"dict": [*moments, ["step", self.state["progress"].get("updates", 0)]]}

    def _pieces(self, name: str, key: str, start: int, end: float) -> Iterator[tuple[int, Tensor]]:
        if name not in self.index["tensors"]:
            raise InputError(f"{self.path}: holds no {name}, so it is not of this model.")
        for stored in self.index["tensors"][name]["slices"]:
            first, last = max(start, stored["start"]), min(end, stored["start"] + stored["length"])
            if first < last:
                flat = self._read(stored["file"], f"{key}/{name}").view(-1)
                if len(flat) != stored["length"]:
                    raise InputError(
                        f"{self.path / stored['file']}: {key}/{name} is not as long as {INDEX} says."
                    )
                yield first, flat[first - stored["start"] : last - stored["start"]]

    def _blocks(self, name: str, key: str, first: int, end: int, size: int) -> Tensor:
        """The rows for those blocks of `size` numbers. Slices that share a block have the same row for it."""
        parts = []
        for stored in self.index["tensors"][name]["slices"]:
            own_first, own_end = stored["start"] // size, -(-(stored["start"] + stored["length"]) // size)
            if first < (stop := min(own_end, end)):
                parts.append(
                    self._read(stored["file"], f"{key}/{name}")[first - own_first : stop - own_first]
                )
                first = stop
        return torch.cat(parts)

    def _read(self, file: str, key: str) -> Tensor:
        with self._opened(file, key) as part:
            return part.get_tensor(key)

    @contextmanager
    def _opened(self, file: str, subject: str) -> Iterator[Any]:
        """Anew each time: a mapping that stays open counts as this process's memory."""
        try:
            with safe_open(self.path / file, "pt") as part:
                yield part
        except SafetensorError as error:
            raise InputError(f"{self.path / file}: cannot read {subject} ({first_line(error)}).") from None
