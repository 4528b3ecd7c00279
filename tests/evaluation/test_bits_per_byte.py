"""`val_bpb` against the length of the text itself."""

import io
import math

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from samestep.data.rows import IGNORE, Rows
from samestep.data.tokenizers import Tokenizer, chars_tokenizer, load_tokenizer
from samestep.evaluation.text_loss import text_loss
from samestep.evaluation.validation import TokenBytes
from samestep.model.scorer import LocalScorer
from tests.evaluation.test_validation import Source

TEXTS = [
    "The name is bound.",
    " opens with a space,  has two\r\n\tand ends in two  ",
    "你好，世界 🙂 naïve café \ufffd ▲",
    "<0x41> and <|endoftext|> and </s> are only text",
    "é",
]


@pytest.fixture(params=["bytes", "chars", "byte-level", "tiktoken", "bpe pieces", "unigram pieces"])
def tokenizer(request, prose, piece_tokenizer, tmp_path, monkeypatch):
    match request.param:
        case "chars":
            return chars_tokenizer(sorted(set("".join(TEXTS))))
        case "byte-level":
            trained = tokenizers.ByteLevelBPETokenizer()
            trained.train_from_iterator([prose, *TEXTS * 9], 600, special_tokens=["<e>"], show_progress=False)
            trained.add_tokens(["café"])
            return Tokenizer.built(
                "bpe", tokenizers.Tokenizer.from_str(trained.to_str()), {"eos_token": "<e>"}, {}
            )
        case "tiktoken":
            merged = [bytes([byte]) for byte in range(256)] + [b"  ", b"he", b"\xe4\xbd", b"\xc3\xa9"]
            ranks, special = {token: rank for rank, token in enumerate(merged)}, {"<|endoftext|>": 270}
            tiny = tiktoken.Encoding(
                "tiny", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special
            )
            monkeypatch.setattr(tiktoken, "list_encoding_names", lambda: ["tiny"])
            monkeypatch.setattr(tiktoken, "get_encoding", lambda name: tiny)
            return load_tokenizer("tiktoken:tiny")
        case "bpe pieces":
            return piece_tokenizer
        case "unigram pieces":
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([*prose.split(". "), *["naïve 你好 <0 x41>"] * 20]),
                model_writer=(written := io.BytesIO()),
                vocab_size=550,
                byte_fallback=True,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                num_threads=1,
                minloglevel=2,
            )
            (tmp_path / "a.model").write_bytes(written.getvalue())
            return load_tokenizer(str(tmp_path / "a.model"))
    return load_tokenizer("bytes")


def joined(tokenizer, texts):
    """Without a separator, a text's first token is predicted after some other."""
    separator = [] if tokenizer.separator is None else [tokenizer.separator]
    ids = [token for text in texts for token in [*separator, *tokenizer.encode(text)]]
    return np.array([ids if separator else [0, *ids]])


def test_tokens_count_for_the_bytes_of_their_text(tokenizer):
    sizes = TokenBytes(tokenizer)
    for texts in [*([text] for text in TEXTS), TEXTS]:
        ids = joined(tokenizer, texts)
        assert sizes.of(ids[:, :-1], ids[:, 1:]).tolist() == [len("".join(texts).encode())]

    nothing = np.array([[IGNORE, tokenizer.vocab_size, tokenizer.vocab_size + 50]])
    assert sizes.of(np.ones_like(nothing), nothing).tolist() == [0]


def test_validation_and_the_loss_on_a_text_agree(piece_tokenizer, sharp_model, evaluator):
    ids = joined(piece_tokenizer, TEXTS)
    length = ids.size - 1
    val = Source("a", Rows(ids[:, :-1], ids[:, 1:], np.arange(length)[None], np.array([length])))
    scorer = LocalScorer(sharp_model(piece_tokenizer.vocab_size))

    scores = evaluator(piece_tokenizer, {}, val=[val]).scores(scorer, 1)

    size = len("".join(TEXTS).encode())
    assert scores["val_bpb"] == pytest.approx(scores["val_loss"] * length / size / math.log(2), rel=1e-12)
    alone = text_loss(
        scorer, piece_tokenizer, [[text] for text in TEXTS], seq_len=length, batch_tokens=length
    )
    assert scores["val_bpb"] == pytest.approx(alone.bits_per_byte)
