"""A file's bytes, decompressed, in blocks, and its text, in pieces or in lines."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

import zstandard

from samestep.config.decoding import decode
from samestep.data.reading.record import MAX_RECORD_CHARS, too_long
from samestep.errors import InputError, first_line

BLOCK_BYTES = 1 << 20
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


@dataclass(frozen=True)
class File:
    """A file here or on the Hub."""

    name: str
    opener: Callable[[], AbstractContextManager[IO[bytes]]]
    encoding: str | None = None  # of its text; guessed if None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The bytes as stored."""
        try:
            with self.opener() as stream:
                yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            if reason := getattr(error, "strerror", None):
                raise InputError(f"{self.name}: {reason}.") from None
            raise InputError(
                f"{self.name}: cut short or damaged ({first_line(error)}). Copy or download it again."
            ) from None

    def blocks(self) -> Iterator[bytes]:
        """The content. Compression is known by the first bytes, whatever the name says."""
        with self.open() as stream:
            start = stream.read(16)
            stream.seek(0)
            read = next((read for magic, read in _COMPRESSIONS.items() if re.match(magic, start)), _plain)
            yield from read(stream)


def _plain(stream: Any) -> Iterator[bytes]:
    return iter(partial(stream.read, BLOCK_BYTES), b"")


def _zstandard(stream: IO[bytes]) -> Iterator[bytes]:
    """The library's own stream reader takes a file that is cut short for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long=31` writes
    frame, content = None, bytearray()
    # Little at a time: a kilobyte can stand for 32 MiB.
    for packed in iter(partial(stream.read, 1024), b""):
        while packed:
            frame = frame or decompressor.decompressobj()
            content += frame.decompress(packed)
            packed, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        while len(content) >= BLOCK_BYTES:
            yield bytes(content[:BLOCK_BYTES])
            del content[:BLOCK_BYTES]
    if frame:
        raise EOFError("it ends inside a zstandard frame")
    if content:
        yield bytes(content)


_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Iterator[bytes]]] = {
    rb"\x1f\x8b": lambda stream: _plain(gzip.open(stream)),  # noqa: SIM115
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstandard,
    rb"BZh[1-9]1AY&SY": lambda stream: _plain(bz2.open(stream)),  # noqa: SIM115
    rb"\xfd7zXZ\x00": lambda stream: _plain(lzma.open(stream)),  # noqa: SIM115
}


def read_text(file: File) -> Iterator[str]:
    """The text in pieces, none empty, with every line ending in a line feed."""
    held, returns_end_lines = "", None
    for piece in decode(_text_blocks(file), file.name, file.encoding):
        piece = held + piece
        piece, held = (piece[:-1], "\r") if piece.endswith("\r") else (piece, "")
        if returns_end_lines is None and ("\n" in piece or "\r" in piece):
            returns_end_lines = _returns_end_lines(piece)
        if "\r" in piece:
            piece = piece.replace("\r\n", "\n")
            piece = piece.replace("\r", "\n") if returns_end_lines else piece
        if piece:
            yield piece
    if held:
        yield held if returns_end_lines is False else "\n"


def _text_blocks(file: File) -> Iterator[bytes]:
    """Nearly any bytes decode as something, so what is plainly not text is refused."""
    blocks = file.blocks()
    start = next(blocks, b"")
    if what := next((what for magic, what in _NOT_TEXT.items() if start.startswith(magic)), None):
        raise InputError(f"{file.name}: this is {what}.")

    if file.encoding:
        wide = b"\0" in "a".encode(file.encoding)
    else:
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if not wide and start.count(0, 0, 512) > 1:
        raise InputError(
            f"{file.name}: holds zero bytes, so it is binary, or UTF-16 with no byte-order mark. Save it as "
            "UTF-8, set the source's `encoding`, or leave it out."
        )
    return chain([start], blocks)


def _returns_end_lines(start: str) -> bool:
    """A carriage return alone is content, unless the first line and most others end so, as on old Macs."""
    first_line = start.replace("\r\n", "\n").partition("\n")[0]
    return "\r" in first_line and start.count("\r") >= start.count("\n")


def split_lines(pieces: Iterable[str], name: str) -> Iterator[str]:
    """Lines, without their endings. Only a line feed ends one; U+2028 and its like are content."""
    begun: list[str] = []
    count = 0
    for piece in pieces:
        first, *others = piece.split("\n")
        begun.append(first)
        if sum(map(len, begun)) > MAX_RECORD_CHARS:
            raise too_long(f"{name}, line {count + 1}")
        if others:
            yield "".join(begun)
            begun = [others.pop()]
            yield from others
            count += len(others) + 1
    if any(begun):
        yield "".join(begun)
