import json
import random

import pytest
import sentencepiece
from transformers import AutoTokenizer

from samestep.cli import main
from samestep.data.tokenizers import load_tokenizer
from samestep.data.tokenizers.training import train_tokenizer
from samestep.errors import InputError


@pytest.fixture
def corpus(tmp_path, prose):
    """One line, longer than SentencePiece would take."""
    (tmp_path / "corpus.jsonl").write_text(json.dumps({"body": " ".join(prose.split())}))
    return tmp_path / "corpus.jsonl"


@pytest.mark.parametrize("algorithm", ["bpe", "unigram"])
def test_the_command_writes_a_lossless_tokenizer_for_both_libraries(corpus, texts, tmp_path, algorithm):
    out = tmp_path / "new" / "tokenizer"
    options = ["--out", str(out), "--vocab-size", "600", "--field", "body", "--algorithm", algorithm]
    assert main(["train-tokenizer", str(corpus), *options]) == 0

    ours, stock = load_tokenizer(out), AutoTokenizer.from_pretrained(out)
    native = sentencepiece.SentencePieceProcessor(model_file=str(out / "tokenizer.model"))
    assert ours.vocab_size == 600
    assert ours.fingerprint == load_tokenizer(out / "tokenizer.model").fingerprint
    for text in texts[1:]:
        assert ours.encode(text) == stock.encode(text) == native.encode(text)
        assert stock.decode(ours.encode(text)) == text


def test_the_sample_is_drawn_from_the_whole_corpus_and_is_the_same_each_time(tmp_path):
    rng = random.Random(0)
    lines = ["".join(rng.choices(letters, k=20)) for letters in ("abc ", "xyz ") for _ in range(1000)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    first, second = (
        train_tokenizer(tmp_path / "a.txt", tmp_path / out, vocab_size=300, sample_chars=4000) for out in "12"
    )

    assert (first / "tokenizer.model").read_bytes() == (second / "tokenizer.model").read_bytes()
    assert {"a", "z"} <= load_tokenizer(first).hf().get_vocab().keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_size": 100}, "alone take 259"),
        ({"vocab_size": 270}, r"characters alone need \d+ pieces"),
        ({"vocab_size": 50_000}, r"yields only \d+ pieces"),
        ({"field": "text"}, "no field `text` among body"),
        ({"split": "train"}, "hub:ORG/NAME"),
    ],
)
def test_what_cannot_be_trained_is_refused_and_leaves_nothing(corpus, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train_tokenizer(corpus, tmp_path / "out", **{"field": "body", **options})
    assert list(tmp_path.iterdir()) == [corpus]


def test_a_folder_in_use_and_an_empty_corpus_are_refused(corpus, tmp_path):
    with pytest.raises(InputError, match="not empty"):
        train_tokenizer(corpus, tmp_path)
    (tmp_path / "blank.txt").write_text(" \n\n")
    with pytest.raises(InputError, match="no text in"):
        train_tokenizer(tmp_path / "blank.txt", tmp_path / "out")
