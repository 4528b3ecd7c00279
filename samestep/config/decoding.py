"""From bytes to text, for recipes and data alike."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from samestep.console import warn
from samestep.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
# Bytes that Windows-1252 leaves unassigned, and UTF-8's own accents and punctuation.
_NEVER_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|\xc3[\xa0-\xbf]|\xe2\x80")

warn_once = cache(warn)  # however many times a file is read


def decode(blocks: Iterable[bytes], name: str) -> Iterator[str]:
    """UTF-8, or what a byte-order mark says. Western text that is not UTF-8 is read as Windows-1252."""
    blocks = iter(blocks)
    first = next(blocks, b"")
    marked = _marked_encoding(first, name)
    decoder = codecs.getincrementaldecoder(marked or "utf-8")()

    undecided, line = not marked, 1  # ASCII reads the same in UTF-8 and in Windows-1252
    for block in chain([first], blocks, [b""]):
        try:
            piece = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            where = f"{name}, line {line + before.count(10)}"
            if not (undecided and before.isascii() and _looks_western(error.object)):
                raise InputError(
                    f"{where}: the byte 0x{error.object[error.start]:02X} is not valid here. The file is "
                    "damaged, or in an encoding other than UTF-8, UTF-16 and Windows-1252. Save it as UTF-8."
                ) from None
            warn_once(f"{where}: not UTF-8, so the file is read as Windows-1252.")
            decoder = codecs.getincrementaldecoder("cp1252")()
            piece = decoder.decode(error.object)

        undecided = undecided and piece.isascii()
        line += piece.count("\n")
        yield piece


def _marked_encoding(start: bytes, name: str) -> str | None:
    if marked := next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if what := next((what for magic, what in _NOT_TEXT.items() if start.startswith(magic)), None):
        raise InputError(f"{name}: this is {what}.")
    if start[:512].count(0) > 1:
        raise InputError(
            f"{name}: holds zero bytes, so it is binary, or UTF-16 with no byte-order mark. Save it as "
            "UTF-8, or leave it out."
        )
    return None


def _looks_western(content: bytes) -> bool:
    """Accents come one or two at a time, where other scripts fill whole words."""
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", content)]
    return 2 * sum(run for run in runs if run > 3) <= sum(runs) and not _NEVER_WESTERN.search(content)
