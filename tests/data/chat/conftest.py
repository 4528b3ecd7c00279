"""Tokenizers and templates in four well-known styles, and a way to read examples back out of rows."""

import json
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from samestep.config.loading import load_recipe
from samestep.data.chat.sources import open_chat
from samestep.data.tokenizers import load_tokenizer

ALTERNATE = (
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
)
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    ),
    "llama2": (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% for m in messages[1 if system else 0:] %}" + ALTERNATE + "{% if m.role == 'user' %}"
        "{{ bos_token + '[INST] ' }}{{ '<<SYS>>\n' + system + '\n<</SYS>>\n\n' if system and loop.first }}"
        "{{ m.content.strip() + ' [/INST]' }}"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content.strip() + ' ' + eos_token }}"
        "{% endif %}{% endfor %}"
    ),
    "llama3": (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim + '<|eot_id|>' }}"
        "{% endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}"
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + ALTERNATE
        + "{{ '<start_of_turn>' + m.role.replace('assistant', 'model') + '\n' }}"
        "{{ m.content | trim + '<end_of_turn>\n' }}{% endfor %}"
        "{{ '<start_of_turn>model\n' if add_generation_prompt }}"
    ),
    None: None,
}  # fmt: skip
SPECIALS = "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <start_of_turn> <end_of_turn>"  # noqa: E501


@pytest.fixture(scope="session")
def tokenizer_for(tmp_path_factory):
    """The folder of a small byte-level BPE that adds a start token and trims its offsets, as real ones do."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, special_tokens=SPECIALS.split())
    bpe.train_from_iterator([topics["specialnames"]], trainer)
    start = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    bpe.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), start])

    @cache
    def saved(style):
        stock = PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>")
        stock.chat_template = TEMPLATES.get(style, style)
        stock.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
        return str(folder)

    return saved


@dataclass
class Seen:
    """One example, as read from a row."""

    ids: list[int]
    text: str
    trained: list[str]


class Opened:
    def __init__(self, data):
        self.data = data
        self.stock = data.tokenizer.hf()
        self.notes = "\n".join(data.notes)

    @property
    def train(self):
        return [example for source in self.data.train.sources for example in self.examples(source)]

    @property
    def val(self):
        return [example for source in self.data.val for example in self.examples(source)]

    def examples(self, source):
        rows = source.read(np.arange(len(source)))
        for ids, targets, positions, length in zip(
            rows.input_ids, rows.targets, rows.position_ids, rows.lengths, strict=True
        ):
            assert (targets[length:] == -100).all() and not positions[length : length + 1].any()
            for start, end in pairwise([*np.flatnonzero(positions[:length] == 0), length]):
                assert positions[start:end].tolist() == list(range(end - start))
                own, wanted = ids[start:end], targets[start:end]
                assert wanted[-1] == -100 and ((wanted[:-1] == own[1:]) | (wanted[:-1] == -100)).all()

                edges = np.flatnonzero(np.diff(wanted != -100, prepend=False)).reshape(-1, 2)
                trained = [self.stock.decode(wanted[first:last]) for first, last in edges]
                yield Seen(own.tolist(), self.stock.decode(own), trained)


@pytest.fixture
def jsonl(tmp_path):
    def write(records, name="chats.jsonl"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        return path

    return write


@pytest.fixture
def chat(tokenizer_for, jsonl):
    """Open chat data from a source, or from a list of records. Other keywords are keys of `data`."""
    loaded = cache(load_tokenizer)

    def opened(train=None, style="chatml", *, records=None, tokenizer=None, **data):
        train = train or jsonl(records)
        data = {"kind": "chat", "train": train, "val_fraction": 0, "seq_len": 512, **data}
        recipe = load_recipe({"data": data, "train": {"batch_tokens": data["seq_len"]}})
        return Opened(open_chat(recipe, loaded(tokenizer or tokenizer_for(style))))

    return opened


@pytest.fixture
def said():
    """A record from turns such as "user: Hello"."""

    def record(*turns, **rest):
        pairs = [turn.split(": ", 1) for turn in turns]
        return {"messages": [{"role": role, "content": text} for role, text in pairs], **rest}

    return record
