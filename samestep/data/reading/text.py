"""A file's text, in pieces or in lines."""

from collections.abc import Iterable, Iterator

from samestep.config.decoding import decode
from samestep.data.reading.file import File
from samestep.data.reading.record import MAX_RECORD_CHARS, too_long


def read_text(file: File) -> Iterator[str]:
    """The text in pieces, none empty, with every line ending in a line feed."""
    held, returns_end_lines = "", None
    for piece in decode(file.blocks(), file.name):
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
