import json
import math
import tracemalloc

import pytest
import torch
import torch.nn.functional as F

from samestep.data.tokenizers import chars_tokenizer
from samestep.evaluation.evaluate import evaluate
from samestep.evaluation.text_loss import text_loss


def summed_loss(model, ids, seq_len):
    total = 0.0
    for start in range(0, len(ids) - 1, seq_len):
        row = torch.tensor(ids[start : start + seq_len + 1])
        with torch.no_grad():
            total += F.cross_entropy(model(row[None, :-1]).logits[0], row[1:], reduction="sum").item()
    return total


@pytest.mark.parametrize("batch_tokens", [1, 48, 10_000])
def test_documents_follow_a_separator_and_every_token_counts_once(
    sharp_model, piece_tokenizer, prose, saved, jsonl, command, batch_tokens
):
    model, texts = (
        sharp_model(piece_tokenizer.vocab_size, context=16),
        [prose[:300], "naïve 日本語", prose[300:400]],
    )
    words = [
        "eval",
        saved(model, piece_tokenizer),
        "--task",
        "loss",
        "--json",
        "--batch-tokens",
        batch_tokens,
    ]

    done = command(*words, "--data", jsonl({"body": text} for text in texts), "--field", "body")

    ids = [token for text in texts for token in [piece_tokenizer.separator, *piece_tokenizer.encode(text)]]
    total, tokens, size = summed_loss(model, ids, 16), len(ids) - 1, len("".join(texts).encode())
    expected = {
        "loss": total / tokens,
        "perplexity": math.exp(total / tokens),
        "tokens": tokens,
        "bytes": size,
    }
    expected |= {"bits_per_byte": total / size / math.log(2), "documents": 3, "seq_len": 16}
    assert json.loads(done.out) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("length", [2, 8, 9, 10, 17])
def test_a_uniform_model_of_four_characters_needs_two_bits_a_byte(sharp_model, saved, tmp_path, length):
    model = sharp_model(4)
    model.lm_head.weight.data.zero_()
    (tmp_path / "a.txt").write_text(("acgt" * 5)[:length])

    folder = saved(model, chars_tokenizer(list("acgt")))
    scores = evaluate(folder, "loss", data=tmp_path / "a.txt", seq_len=4, batch_tokens=8)

    assert (scores.tokens, scores.bytes) == (length - 1, length - 1)
    assert (scores.bits_per_byte, scores.perplexity) == pytest.approx((2, 4))


def test_memory_does_not_grow_with_the_text(byte_tokenizer):
    class Indifferent:
        def token_losses(self, input_ids, targets):
            return torch.ones(targets.shape)

    def peak(pieces):
        tracemalloc.start()
        document = ("lorem ipsum\n" * 50_000 for _ in range(pieces))
        scores = text_loss(Indifferent(), byte_tokenizer, [document], seq_len=1024, batch_tokens=1 << 16)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert scores.bytes == pieces * 600_000
        return most

    assert peak(32) < 1.5 * peak(8)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a text to score"),
        (["--data", "one.txt"], "too little text"),
        (["--data", "absent.txt"], "absent.txt"),
        (["--data", "one.txt", "--seq-len", 17], "Choose 16 or less"),
        (["--data", "one.txt", "--limit", 0], "limit: should be at least 1"),
        (["--data", "one.txt", "--convention", "harness"], "belongs to the task hellaswag"),
    ],
)
def test_bad_input_is_refused(sharp_model, saved, command, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.txt").write_text("a")

    done = command(
        "eval", saved(sharp_model(2, context=16), chars_tokenizer(["a", "b"])), "--task", "loss", *words
    )

    assert (done.status, done.out) == (2, "")
    assert message in done.err
