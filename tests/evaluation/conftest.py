"""Tiny models with sharp weights, on which a leak between tokens shows, and several ranks in one process."""

import io
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from samestep.cli import main
from samestep.config import load_recipe
from samestep.data.tokenizers import load_tokenizer
from samestep.evaluation.during_training import Evaluator
from samestep.model.scorer import LocalScorer

PROSE = " ".join(topics["execmodel"].split())


@pytest.fixture(scope="session")
def prose():
    return PROSE


@pytest.fixture(scope="session")
def byte_tokenizer():
    return load_tokenizer("bytes")


@pytest.fixture(scope="session")
def piece_tokenizer(tmp_path_factory):
    """SentencePiece with byte fallback, as Llama's is."""
    path, written = tmp_path_factory.mktemp("pieces") / "pieces.model", io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.split(". ")),
        model_writer=written,
        vocab_size=600,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    path.write_bytes(written.getvalue())
    return load_tokenizer(str(path))


@pytest.fixture(scope="session")
def sharp_model():
    def build(vocab_size, arch="gpt2", context=512, **keys):
        if arch != "gpt2":
            keys |= {"intermediate_size": 32, "num_key_value_heads": 2}
        config = AutoConfig.for_model(
            arch,
            vocab_size=vocab_size,
            hidden_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=context,
            initializer_range=0.3,
            bos_token_id=None,
            eos_token_id=None,
            pad_token_id=None,
            **keys,
        )
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).eval()

    return build


@pytest.fixture
def saved(tmp_path):
    """Write a stock model folder."""

    def save(model, tokenizer):
        model.save_pretrained(tmp_path / "model")
        tokenizer.save(tmp_path / "model")
        return tmp_path / "model"

    return save


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def evaluator():
    def build(tokenizer, keys, *, val=(), packed=False, stop_ids=()):
        corpus = SimpleNamespace(tokenizer=tokenizer, val=val, packed=packed, stop_ids=stop_ids)
        return Evaluator(load_recipe({}, {"data.seq_len": 16, **keys}), corpus)

    return build


@pytest.fixture(scope="session")
def hellaswag_records():
    rng, words = random.Random(0), [word for word in PROSE.split() if word.isalpha()]

    def phrase(most):
        return " ".join(rng.choices(words, k=rng.randint(1, most)))

    records = []
    for index in range(24):
        wikihow = index % 3 == 0
        ctx_a = f"[header] {phrase(3)} [title] {phrase(3)}. [step]" if wikihow else f"{phrase(8)}."
        ctx_b = "" if wikihow else f"a {phrase(2)} TV"
        ending = '{}, it\'s "so". [substeps] {}' if wikihow else "{} {}."
        records.append(
            {
                "activity_label": phrase(2),
                "ctx_a": ctx_a,
                "ctx_b": ctx_b,
                "ctx": f"{ctx_a} {ctx_b}".strip(),
                "endings": [ending.format(phrase(2), phrase(2)) for _ in range(4)],
                "label": rng.randrange(4),
            }
        )
    return records


@pytest.fixture
def jsonl(tmp_path):
    def write(records):
        (tmp_path / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / "records.jsonl"

    return write


class Rank:
    """One of several ranks. As under ZeRO-3, each call waits until every rank has made the same one."""

    def __init__(self, model, rank, barrier, mailbox):
        self.local = LocalScorer(model)
        self.context = self.local.context
        self.data_rank, self.data_size = rank, barrier.parties
        self.barrier, self.mailbox = barrier, mailbox
        self.batches = []
        self.stop_checks = 0
        self.same_rows = True  # as for samples, which every rank draws

    def meet(self, call, value=None):
        self.mailbox[self.data_rank] = call, value
        self.barrier.wait()
        calls, values = zip(*self.mailbox, strict=True)
        self.barrier.wait()
        assert set(calls) == {call}
        return values

    def token_losses(self, input_ids, targets, position_ids=None, visible=None):
        self.meet("token_losses")
        self.batches.append(SimpleNamespace(targets=targets, position_ids=position_ids, visible=visible))
        return self.local.token_losses(input_ids, targets, position_ids, visible)

    def next_logits(self, input_ids):
        rows = self.meet("next_logits", input_ids.tolist())
        assert not self.same_rows or len({str(ids) for ids in rows}) == 1
        return self.local.next_logits(input_ids)

    def gather(self, value):
        return self.meet("gather", value)

    def check_stop(self):
        self.meet("check_stop")
        self.stop_checks += 1


@pytest.fixture(scope="session")
def on_ranks():
    """Run `work(scorer)` on one rank for each model. Returns their results, and the scorers."""

    def run(models, work):
        barrier, mailbox = threading.Barrier(len(models), timeout=60), [None] * len(models)
        ranks = [Rank(model, rank, barrier, mailbox) for rank, model in enumerate(models)]
        with ThreadPoolExecutor(len(models)) as pool:
            return list(pool.map(work, ranks)), ranks

    return run
