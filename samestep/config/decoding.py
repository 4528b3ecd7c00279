"""From bytes to text, for recipes and data alike."""

import codecs
import math
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import chain

from samestep.console import tell, warn
from samestep.errors import InputError

# The first of these that fits is taken. A guess among the other code pages is too often wrong.
_CANDIDATES = ["utf_32", "utf_8", "utf_16", "cp1252"]
_ASCII = bytes(range(128))
_SAMPLE_BYTES = 256
_ADVICE = "Save it as UTF-8, or set the source's `encoding`."

warn_once = cache(warn)  # however many times a file is read


def decode(blocks: Iterable[bytes], name: str, encoding: str | None = None) -> Iterator[str]:
    """The text, in pieces. With no `encoding`, one is guessed where the bytes stop being ASCII."""
    blocks, line = iter(blocks), 1
    decoder = codecs.getincrementaldecoder(encoding or "ascii")()

    for number, block in enumerate(chain(blocks, [b""])):
        if not encoding and not block.isascii():
            block += b"" if block.endswith(b"\n") else next(blocks, b"")  # a pipe's next line may never come
            rest = block.lstrip(_ASCII) if block[0] else block  # UTF-32's mark can open with zeros
            where = f"{name}, line {line + block.count(10, 0, -len(rest))}"
            encoding = _guess(rest[:_SAMPLE_BYTES], where)
            decoder = codecs.getincrementaldecoder(encoding)()

        try:
            piece = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            raise InputError(
                f"{name}, line {line + error.object.count(10, 0, error.start)}: the byte "
                f"0x{error.object[error.start]:02X} is not valid {codecs.lookup(str(encoding)).name}. The "
                f"file is damaged, or in another encoding. {_ADVICE}"
            ) from None
        except UnicodeError as error:
            raise InputError(f"{name}: {error}. {_ADVICE}") from None

        line += piece.count("\n")
        yield piece if number else piece.removeprefix("\ufeff")


@lru_cache  # a file is opened several times
def _guess(sample: bytes, where: str) -> str:
    from charset_normalizer import from_bytes

    # The library takes whole characters only, and one of any four cuts falls between two. There is no
    # threshold, since valid UTF-8 is UTF-8 however odd its text.
    fitting = (
        match.encoding
        for cut in {sample[: max(len(sample) - spare, 1)] for spare in range(4)}
        for match in from_bytes(cut, cp_isolation=_CANDIDATES, threshold=math.inf, preemptive_behaviour=False)
    )
    encoding = min(fitting, key=_CANDIDATES.index, default="utf_8")

    if encoding == "cp1252":
        tell(  # on any rank, since only one may read the file
            f"warning: {where}: not UTF-8, so its encoding is guessed to be Windows-1252 (cp1252), which "
            f"gives {sample[:30].decode(encoding, 'replace')!r}. If that is garbled, set the source's "
            "`encoding`, such as cp1251 or gbk."
        )
    return encoding
