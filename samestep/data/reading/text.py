"""From bytes to text, and from text to lines."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from samestep.console import warn
from samestep.data.reading.file import File
from samestep.data.reading.record import MAX_RECORD_CHARS, too_long
from samestep.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_DATA = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
# Western text has its accents one or two at a time. Other scripts, and damaged UTF-8, do not look so.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\x81\x8d\x8f\x90\x9d]|\xc3[\xa0-\xbf]|\xe2\x80")

notice = cache(warn)  # once, however many times a file is read


def read_text(file: File) -> Iterator[str]:
    """The text in pieces, none empty, with every line ending in a line feed."""
    held, ending = "", None
    for piece in _decoded(file):
        piece = held + piece
        piece, held = (piece[:-1], "\r") if piece.endswith("\r") else (piece, "")
        # A carriage return alone is content, except in a file that knows no other line ending.
        ending = ending or ("\r" if "\r" in piece and "\n" not in piece else "\r\n")
        if piece:
            yield piece.replace("\r\n", "\n").replace(ending, "\n") if "\r" in piece else piece
    if held:
        yield "\n" if ending == "\r" else held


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


def _decoded(file: File) -> Iterator[str]:
    blocks = file.blocks()
    first = next(blocks, b"")
    marked = _marked_encoding(first, file.name)
    decoder = codecs.getincrementaldecoder(marked or "utf-8")()

    undecided, line = not marked, 1  # ASCII reads the same in UTF-8 and in Windows-1252
    for block in chain([first], blocks, [b""]):
        try:
            piece = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            line += before.count(b"\n")
            if not (undecided and before.isascii()) or _NOT_WESTERN.search(error.object):
                raise InputError(
                    f"{file.name}, line {line}: the byte 0x{error.object[error.start]:02X} is not valid "
                    f"{error.encoding.upper()}. The file is damaged or in another encoding; save it as UTF-8."
                ) from None
            notice(f"{file.name} is not UTF-8 (line {line}), so it is read as Windows-1252.")
            line -= before.count(b"\n")
            decoder = codecs.getincrementaldecoder("cp1252")()
            piece = decoder.decode(error.object)

        undecided = undecided and piece.isascii()
        line += piece.count("\n")
        yield piece


def _marked_encoding(start: bytes, name: str) -> str | None:
    if marked := next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if what := next((what for magic, what in _NOT_DATA.items() if start.startswith(magic)), None):
        raise InputError(f"{name}: this is {what}.")
    if b"\0" in start[:512]:
        raise InputError(
            f"{name}: holds zero bytes, so it is binary, or UTF-16 with no byte-order mark. Save it as "
            "UTF-8, or leave it out with a glob such as 'folder/*.txt'."
        )
    return None
