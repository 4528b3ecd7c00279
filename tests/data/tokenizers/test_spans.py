import random

import numpy as np
import pytest

from samestep.data.tokenizers import spans
from samestep.errors import InputError

SIZE = 2000


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(spans, "SPAN_CHARS", SIZE)
    monkeypatch.setattr(spans, "MAX_SPAN_CHARS", 4 * SIZE)


def documents(prose):
    rng = random.Random(0)
    return {
        "prose": prose[:9000],
        "one line": " ".join(prose.split())[:9000],
        "no spaces": "".join(prose.split())[:9000],
        "digits": "x" + "".join(rng.choices("1234", k=7000)),
        "one letter": "the " + "a" * 7001,
        "Chinese": "".join(rng.choices("你好，世界🙂", k=7000)),
        "blank": "a" + " " * 7000 + "b",
    }


def test_a_long_document_in_spans_has_the_ids_of_the_whole(tokenizer, prose):
    for name, text in documents(prose).items():
        parts = list(tokenizer.spans([text]))
        ids = np.concatenate([tokenizer.encode_span(span) for span in parts]).tolist()

        assert "".join(span.text for span in parts) == text
        assert (max(len(span.text) for span in parts) <= 4 * SIZE and len(parts) > 1) or name == "blank"
        if "unigram" in tokenizer.name:  # equally good orders of the same pieces may swap
            assert sorted(ids) == sorted(tokenizer.encode(text)), name
        else:
            assert ids == tokenizer.encode(text), name


def test_spans_do_not_depend_on_how_the_text_arrives(load, prose):
    pieces = [prose[at : at + 777] for at in range(0, len(prose), 777)]
    assert list(load("bpe").spans(pieces)) == list(load("bpe").spans([prose]))


def test_an_endless_document_yields_spans_as_it_is_read(load):
    endless = iter(lambda: "word " * 100, None)
    assert len(next(load("bpe").spans(endless)).text) <= SIZE


def test_an_empty_document_has_no_spans(load):
    assert list(load("bytes").spans(["", ""])) == []


def test_text_that_cannot_be_cut_is_refused_rather_than_held():
    def one_token(text):
        return np.array([len(text)])

    with pytest.raises(InputError, match="no place where the tokenizer can cut"):
        list(spans.cut_into_spans(one_token, ["a" * 5 * SIZE]))
