"""How many bytes of UTF-8 text tokens stand for."""

import re

import numpy as np
import tokenizers

from samestep.data.rows import IGNORE, Ids
from samestep.data.tokenizers import Tokenizer

_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


class TokenBytes:
    """A special token stands for no text, and neither does an id that the tokenizer lacks."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
        ids = range(tokenizer.vocab_size)
        pieces = [backend.id_to_token(token) or "" for token in ids]

        if "ByteLevel" in repr(backend.decoder):  # it writes each byte as one character
            alone = sizes = np.array([len(piece) for piece in pieces])
        else:
            # SentencePiece puts a space before a text, which decoding drops. So a second copy is measured.
            alone, twice = (
                np.array([len(text.encode()) for text in backend.decode_batch([[t] * copies for t in ids])])
                for copies in (1, 2)
            )
            sizes = twice - alone
            sizes[[bool(_BYTE_PIECE.fullmatch(piece)) for piece in pieces]] = 1
        for token, added in backend.get_added_tokens_decoder().items():
            sizes[token] = 0 if added.special else len(added.content.encode())

        self._separator = tokenizer.separator
        self._sizes = np.append(sizes, 0)
        self._opening_sizes = np.append(sizes - (alone < sizes), 0)

    def of(self, input_ids: Ids, targets: Ids) -> Ids:
        """The bytes of each row's targets, [rows]."""
        opening, later = (sizes.take(targets, mode="clip") for sizes in (self._opening_sizes, self._sizes))
        return np.where(input_ids == self._separator, opening, later).sum(1, where=targets != IGNORE)
