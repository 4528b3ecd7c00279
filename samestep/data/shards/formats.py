"""Where the tokens lie in a shard. Formats share the suffix `.bin`, so the content decides."""

import re
import struct
import warnings
from dataclasses import dataclass

import numpy as np
from numpy.lib import format as npy

from samestep.data.remote import AnyPath
from samestep.errors import InputError

SUFFIXES = (".npy", ".bin")

_HEAD_BYTES = 4096
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_LITGPT_MAGIC = b"LITPKDS"
_LITGPT_HEADER = struct.Struct("<7sQBQ")  # its codes for types are Megatron's
# Other files that are named .bin, by their first bytes. Each is too long to be spelt by ids by chance.
_NOT_SHARDS = {
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0|BZh\d1AY|\x04\x22\x4d\x18": "is compressed. Unpack it",
    rb"PK\x03\x04|\x80\x02\x8a\x0a|\x80[\x04\x05]\x95.{4}\0{4}": (
        "is a zip archive or a pickle, as torch.save writes. If it holds ids, write them with numpy.save"
    ),
    rb'.{4}\0{4}\{"|GGUF|\x89HDF|PAR1\x15|ARROW1|\xff{4}..\0\0|\x89PNG|%PDF-': (
        "is another kind of file than a token shard. If it holds ids, write them with numpy.save"
    ),
}


@dataclass(frozen=True)
class Header:
    format: str
    dtype: np.dtype
    offset: int  # bytes before the first token
    tokens: int


def dtype_for(vocab_size: int) -> np.dtype:
    """How our own shards store ids."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def read_header(path: AnyPath) -> Header:
    """Recognise a shard from its first bytes, and refuse one that is not whole."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        headed = _numpy(path, head) or _litgpt(path, head) or _megatron(path) or _llmc(path, head)
        header = headed or _bare(path, head, size)
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot read this shard ({error.strerror}).") from None

    if header.dtype.kind not in "iu":
        raise InputError(f"{path}: holds {header.dtype} values, not token ids. Save the ids as integers.")

    expected = header.offset + header.tokens * header.dtype.itemsize
    if size != expected:
        raise InputError(
            f"{path}: {'truncated' if size < expected else 'damaged'}. A {header.format} shard of "
            f"{header.tokens:,} tokens takes {expected:,} bytes, not {size:,}. Copy or make it again."
        )
    if header.tokens <= 0:
        raise InputError(f"{path}: this shard is empty. Remove it, or make it again.")
    return header


def _numpy(path: AnyPath, head: bytes) -> Header | None:
    if not head.startswith(npy.MAGIC_PREFIX):
        if head and path.suffix.lower() == ".npy":
            raise InputError(f"{path}: has no NumPy header. Copy it again, or write it with numpy.save.")
        return None

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else None
            shape, _, dtype = (read_header or npy.read_array_header_2_0)(file)
        except InputError:
            raise
        except Exception:  # it is parsed as Python, which can raise nearly anything
            raise InputError(f"{path}: its NumPy header is truncated or damaged. Copy it again.") from None
        offset = file.tell()

    if len(shape) != 1:
        raise InputError(f"{path}: has shape {shape}, but a shard is one run of ids. Save array.ravel().")
    return Header("NumPy", dtype, offset, shape[0])


def _litgpt(path: AnyPath, head: bytes) -> Header | None:
    """The packed chunks of LitGPT, Lit-LLaMA and TinyLlama."""
    if not head.startswith(_LITGPT_MAGIC):
        return None

    _, version, code, tokens = _LITGPT_HEADER.unpack_from(head.ljust(_LITGPT_HEADER.size, b"\0"))
    if version != 1 or code not in _MEGATRON_TYPES:
        raise InputError(f"{path}: truncated, or not a LitGPT chunk of version 1. Copy or make it again.")
    return Header("LitGPT", np.dtype(_MEGATRON_TYPES[code]), _LITGPT_HEADER.size, tokens)


def _megatron(path: AnyPath) -> Header | None:
    index = path.with_suffix(".idx")
    if not index.exists():
        return None

    damaged = InputError(f"{index}: truncated, or not a Megatron index of version 1. Copy or make it again.")
    with index.open("rb") as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\xff")
        magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise damaged
        if index.stat().st_size < len(header) + 12 * sequences + 8 * documents:
            raise damaged

        dtype = np.dtype(_MEGATRON_TYPES[code])
        if not sequences:
            return Header("Megatron", dtype, 0, 0)

        # Sequences lie end to end, so the last one's offset and length give the total.
        file.seek(len(header) + 4 * (sequences - 1))
        (length,) = struct.unpack("<i", file.read(4))
        file.seek(len(header) + 4 * sequences + 8 * (sequences - 1))
        (start,) = struct.unpack("<q", file.read(8))
    return Header("Megatron", dtype, 0, start // dtype.itemsize + length)


def _llmc(path: AnyPath, head: bytes) -> Header | None:
    magic, version, tokens = struct.unpack_from("<iiI", head.ljust(12, b"\0"))
    # Bare ids can spell a magic number by chance, but not the zeros that fill a header.
    if any(head[16:_LLMC_HEADER_BYTES]):
        return None

    if magic == _LLMC_EVALUATION:
        raise InputError(f"{path}: an llm.c evaluation file, not a token shard. Leave it out of the data.")
    if (magic, version) in _LLMC_TYPES:
        return Header("llm.c", np.dtype(_LLMC_TYPES[magic, version]), _LLMC_HEADER_BYTES, tokens)
    if any(magic == known for known, _ in _LLMC_TYPES):
        raise InputError(f"{path}: an llm.c shard of unknown version {version}. Make it again.")
    return None


def _bare(path: AnyPath, head: bytes, size: int) -> Header:
    """Anything reads as uint16, so what is plainly something else is refused."""
    if len(head) >= 100 and b" " in head and all(32 <= byte < 127 or byte in b"\t\r\n" for byte in head):
        raise InputError(
            f"{path}: holds text, not token ids. If it is a Git LFS pointer, download the real file; "
            "if it is a document, name it .txt."
        )

    if what := next((what for magic, what in _NOT_SHARDS.items() if re.match(magic, head, re.DOTALL)), None):
        raise InputError(f"{path}: {what}.")
    if _has_header(head, size):
        raise InputError(
            f"{path}: starts with a header of a format that samestep does not know, which would be trained "
            "on as tokens. Write the ids alone with numpy.save."
        )

    # Read in halves, wide ids alternate with zeros, or with the few values that pass 16 bits.
    low, high = np.frombuffer(head, "<u2", count=len(head) // 4 * 2).reshape(-1, 2).T
    if len(np.unique(low)) > 16 and high.max() <= (3 if low.max() > 255 else 0):
        raise InputError(
            f"{path}: seems to hold ids wider than 16 bits, with no header to say so. Put its Megatron "
            ".idx beside it, or write it with numpy.save."
        )
    return Header("nanoGPT", np.dtype("<u2"), 0, (size + 1) // 2)


def _has_header(head: bytes, size: int) -> bool:
    """Whether a file opens with a format's name, a table of offsets, or a count that fits its size."""
    if re.match(rb"[A-Z]{3}[A-Z0-9_]{3}|[A-Za-z]{4}[\x01-\x0f]\0\0\0", head):
        return True
    if size < 256:  # small ids would pass for counts
        return False

    # LitData: the number of items, where each begins, and where the last ends.
    items, first, second = struct.unpack_from("<III", head)
    if items and first == 4 * (items + 2) < second <= size:
        return True

    fields = [(at, 4) for at in range(0, 32, 4)] + [(at, 8) for at in range(32)]
    padded = [length for length in (64, 128, 256, 512, 1024) if length < size and not any(head[64:length])]
    return any(
        size - width * int.from_bytes(head[at : at + length], "little") == header
        for at, length in fields
        for width in (1, 2, 4)  # it counts bytes, or tokens
        for header in [*range(at + length, 33, 4), at + length, *padded]
    )
