"""Writing a checkpoint: each process its own slices, under a hidden name until all of them are whole."""

import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from samestep.checkpoint.reading import FORMAT_VERSION, INDEX, STOCK, index_checksum
from samestep.checkpoint.tensor_files import Checksum, checksum_of, write_tensors
from samestep.files import flush_to_disk, remove, write_json
from samestep.parallel.layout import Slice
from samestep.parallel.world import World

# A file, and the name, start and length of each of its slices.
Part = tuple[str, Checksum, list[tuple[str, int, int]]]


@dataclass(frozen=True)
class Snapshot:
    """One process's share of a checkpoint."""

    state: dict[str, Any]
    shapes: Mapping[str, tuple[int, ...]]
    slices: Sequence[Slice]
    stock_files: Mapping[str, bytes]  # the main process's are written

    def copied(self) -> Self:
        """On the host, and safe from further updates."""
        copies = [
            replace(
                piece, tensors={key: tensor.to("cpu", copy=True) for key, tensor in piece.tensors.items()}
            )
            for piece in self.slices
        ]
        return replace(self, slices=copies)


def write_checkpoint(folder: Path, snapshot: Snapshot, world: World) -> None:
    """All processes call this. If it fails on one, it raises on all and leaves nothing behind."""
    draft = folder.with_name(f".{folder.name}.partial")
    try:
        world.on_main(lambda: _start(draft, snapshot.stock_files))
        parts = world.each(lambda: _write_part(draft / f"part-{world.rank:05d}.safetensors", snapshot))
        world.on_main(lambda: _finish(draft, folder, snapshot, parts))
    except (OSError, FloatingPointError):
        if world.is_main:
            shutil.rmtree(draft, ignore_errors=True)
        raise


def clear_drafts(parent: Path) -> None:
    """Delete what a killed run left half written or half removed."""
    for path in [*parent.glob(".*.partial"), *parent.glob(".*.removed")]:
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _start(draft: Path, stock_files: Mapping[str, bytes]) -> None:
    remove(draft)
    for name, content in stock_files.items():
        path = draft / STOCK / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        flush_to_disk(path)
    flush_to_disk(draft / STOCK)


def _write_part(path: Path, snapshot: Snapshot) -> Part:
    tensors, stretches = {}, []
    for piece in snapshot.slices:
        shape, length = snapshot.shapes[piece.name], len(piece.tensors["weight"])
        if length:
            stretches.append((piece.name, piece.start, length))
            for key, tensor in piece.tensors.items():
                tensors[f"{key}/{piece.name}"] = tensor.view(shape) if length == math.prod(shape) else tensor
    return path.name, write_tensors(path, tensors), stretches


def _finish(draft: Path, folder: Path, snapshot: Snapshot, parts: Sequence[Part]) -> None:
    files = {f"{STOCK}/{name}": checksum_of(draft / STOCK / name) for name in snapshot.stock_files}
    tensors: dict[str, Any] = {name: {"shape": list(s), "slices": []} for name, s in snapshot.shapes.items()}
    for file, checksum, stretches in parts:
        files[file] = checksum
        for name, start, length in stretches:
            tensors[name]["slices"].append({"file": file, "start": start, "length": length})

    for name, entry in tensors.items():
        entry["slices"].sort(key=lambda stored: stored["start"])
        ends = [0, *(stored["start"] + stored["length"] for stored in entry["slices"])]
        if ends != [*(stored["start"] for stored in entry["slices"]), math.prod(entry["shape"])]:
            raise RuntimeError(f"the processes' slices of {name} do not make up the whole of it")

    index = {"format_version": FORMAT_VERSION, "state": snapshot.state, "tensors": tensors, "files": files}
    write_json(draft / INDEX, index | {"xxh3": index_checksum(index)})
    remove(folder)
    draft.rename(folder)
    flush_to_disk(folder.parent)
