"""Samples during training, `samestep generate` and `samestep chat`, against stock `generate`."""

import copy
import io
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoTokenizer

from samestep.config import load_recipe
from samestep.data.tokenizers import chars_tokenizer, from_transformers
from samestep.errors import InputError
from samestep.inference.generate import chat, generate
from samestep.model.scorer import LocalScorer

LETTERS = [*map(chr, range(32, 127)), "\n"]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }};{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def letters():
    return chars_tokenizer(LETTERS)


@pytest.fixture(scope="module")
def chatty(letters):
    stock = letters.hf()
    stock.chat_template = TEMPLATE
    return from_transformers(stock, "chatty")


@pytest.fixture(scope="module")
def model(sharp_model):
    return sharp_model(len(LETTERS), "llama")


def stock_reply(model, prompt, count, **options):
    ids = torch.tensor([[LETTERS.index(letter) for letter in prompt]])
    [output] = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return "".join(LETTERS[token] for token in output[len(prompt) :])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.3, "top_k": 0},
        {"top_k": 3},
        {"top_p": 0.5, "temperature": 2.0},
        {"repetition_penalty": 3.0},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3},
    ],
)
def test_sampling_draws_what_stock_generate_draws_from_the_same_seed(model, letters, saved, command, options):
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]

    done = command(
        "generate", saved(model, letters), "--prompt", "Once", "--max-new-tokens", 30, "--seed", 7, *flags
    )

    torch.manual_seed(7)
    assert done.out == f"Once{stock_reply(model, 'Once', 30, do_sample=True, **{'top_k': 50} | options)}\n"


@pytest.mark.parametrize(
    ("arch", "keys"), [("gpt2", {}), ("gpt_neox", {}), ("mistral", {"sliding_window": 4}), ("mamba", {})]
)
def test_greedy_text_streams_through_the_cache_as_stock_generate_s(
    sharp_model, piece_tokenizer, saved, arch, keys
):
    model, pieces = sharp_model(piece_tokenizer.vocab_size, arch, **keys), []
    model.get_output_embeddings().weight.data[:259] = 0  # no special tokens or lone bytes
    stock = AutoTokenizer.from_pretrained(folder := saved(model, piece_tokenizer))

    text = generate(
        folder, "The name", greedy=True, repetition_penalty=2, max_new_tokens=12, on_text=pieces.append
    )

    [ids] = model.generate(
        **stock("The name", return_tensors="pt"), repetition_penalty=2.0, max_new_tokens=12
    )
    assert f"The name{text}" == stock.decode(ids, skip_special_tokens=True)
    assert "".join(pieces) == text
    assert len(pieces) == 12


def test_the_cache_runs_each_token_once(model, letters, saved):
    lengths = []

    def count(module, inputs, output):
        if isinstance(module, torch.nn.Embedding):
            lengths.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_hook(count):
        generate(saved(model, letters), "Once", max_new_tokens=4)

    assert lengths[-4:] == [4, 1, 1, 1]


def test_the_window_slides_past_the_context(sharp_model, letters, saved, evaluator):
    model, text = sharp_model(len(LETTERS), context=8, tie_word_embeddings=False), "Once"
    for _ in range(16):
        with torch.no_grad():
            text += LETTERS[model(torch.tensor([list(letters.encode(text[-8:]))])).logits[0, -1].argmax()]

    keys = {"samples": {"prompts": "Once", "temperature": 0, "max_new_tokens": 16}}
    assert evaluator(letters, keys).samples(LocalScorer(model), 0) == [("Once", text[4:])]
    assert generate(saved(model, letters), "Once", greedy=True, max_new_tokens=16, echo=True) == text


def test_no_id_beyond_the_tokenizer_is_drawn(sharp_model, saved, evaluator):
    model, tokenizer = sharp_model(200), chars_tokenizer(["a", "b"])

    [sample] = evaluator(tokenizer, {"samples.prompts": "a"}).samples(LocalScorer(model), 0)
    text = generate(saved(model, tokenizer), "a", max_new_tokens=64)

    assert sample.reply.count("a") + sample.reply.count("b") == text.count("a") + text.count("b") == 64


def test_a_chat_model_answers_through_its_template_and_stops(model, chatty, saved, evaluator):
    endless = stock_reply(model, "<user>Hi;<assistant>", 20)
    last = list(dict.fromkeys(endless))[-1]
    expected, stop_ids = endless.partition(last)[0], [LETTERS.index(last)]
    stopping = copy.deepcopy(model)
    stopping.generation_config.eos_token_id = stop_ids
    keys = {"data.kind": "chat", "samples": {"prompts": "Hi", "greedy": True}}

    assert expected
    assert evaluator(chatty, keys, stop_ids=stop_ids).samples(LocalScorer(model), 0) == [("Hi", expected)]
    assert generate(saved(stopping, chatty), "Hi", greedy=True) == expected
    assert generate(saved(model, chatty), "Hi", greedy=True, raw=True, max_new_tokens=9) == stock_reply(
        model, "Hi", 9
    )


def test_a_raw_prompt_passes_the_template_by(model, chatty, evaluator):
    prompts = ["Hi", {"text": "Hi", "raw": False}]
    keys = {"samples": {"prompts": prompts, "raw": True, "greedy": True, "max_new_tokens": 8}}

    replies = [sample.reply for sample in evaluator(chatty, keys).samples(LocalScorer(model), 0)]

    assert replies == [stock_reply(model, "Hi", 8), stock_reply(model, "<user>Hi;<assistant>", 8)]


def test_an_empty_prompt_opens_a_document_and_the_next_separator_ends_it(sharp_model, byte_tokenizer, saved):
    model, [letter] = sharp_model(byte_tokenizer.vocab_size, "llama"), byte_tokenizer.encode("x")
    for parameter in [*model.model.layers.parameters(), model.lm_head.weight]:
        parameter.data.zero_()
    for place, (token, successor) in enumerate(
        [(byte_tokenizer.separator, letter), (letter, byte_tokenizer.separator)]
    ):
        model.model.embed_tokens.weight.data[token] = model.lm_head.weight.data[successor] = torch.eye(16)[
            place
        ]

    assert generate(saved(model, byte_tokenizer), greedy=True) == "x"


def test_each_prompt_has_its_own_settings(model, letters, evaluator):
    prompts = [
        "A",
        {"text": "A", "max_new_tokens": 20, "repetition_penalty": 5},
        {"text": "B", "greedy": False, "top_k": 1},
        {"text": "B", "greedy": False, "top_p": 1e-6},
        {"text": "B", "greedy": False, "temperature": 1e-4},
        {"text": "B", "greedy": False},
    ]
    keys = {"samples": {"prompts": prompts, "greedy": True, "max_new_tokens": 8}}

    *replies, drawn = [sample.reply for sample in evaluator(letters, keys).samples(LocalScorer(model), 0)]

    greedy = stock_reply(model, "B", 8)
    assert replies == [
        stock_reply(model, "A", 8),
        stock_reply(model, "A", 20, repetition_penalty=5.0),
        *[greedy] * 3,
    ]
    assert drawn != greedy


def test_samples_depend_on_the_seed_and_step_and_not_on_earlier_draws(model, letters, evaluator):
    keys, scorer = {"samples": {"prompts": ["A", "A"], "max_new_tokens": 8}}, LocalScorer(model)
    unbroken = evaluator(letters, keys)

    earlier, later = unbroken.samples(scorer, 10), unbroken.samples(scorer, 20)

    assert later == evaluator(letters, keys).samples(scorer, 20)
    assert len({*earlier, *later, *evaluator(letters, keys | {"seed": 1}).samples(scorer, 20)}) == 6


def test_ranks_whose_logits_differ_follow_the_first(model, letters, evaluator, on_ranks):
    other = copy.deepcopy(model)
    other.lm_head.weight.data.neg_()
    sampling = evaluator(letters, {"samples.prompts": ["A", "B"]}, stop_ids=range(0, 96, 8))

    results, _ = on_ranks([model, other], lambda scorer: sampling.samples(scorer, 3))

    assert results == [sampling.samples(LocalScorer(model), 3)] * 2
    assert results[0] != sampling.samples(LocalScorer(other), 3)


def test_logits_that_are_not_finite_end_the_sample_and_not_the_run(model, letters, evaluator, capsys):
    broken = copy.deepcopy(model)
    broken.lm_head.weight.data[5] = torch.nan

    assert evaluator(letters, {"samples.prompts": "A"}).samples(LocalScorer(broken), 0) == [("A", "")]
    assert "not finite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("samples.prompts=[é]", "samples.prompts: 'é': "),
        ("samples.prompts=['']", "the prompt is empty"),
        ("samples.prompts=[ROMEO: ]", "in quotes if it holds a colon"),
        ("samples.prompts=[{text: a, topk: 3}]", "Did you mean samples.prompts.top_k"),
        ("samples.prompts=[{text: a, top_p: 0}]", "samples.prompts.top_p.*: should be greater than 0"),
    ],
)
def test_a_bad_prompt_is_refused_before_training(letters, evaluator, override, message):
    with pytest.raises(InputError, match=message):
        evaluator(letters, {"samples": load_recipe({}, [override]).samples.model_dump()})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "--prompt", "a", "--top-p", 2], "top_p: should be less than or equal to 1, not 2.0"),
        (["generate", "--prompt", "a", "--seed", -1], "seed: should be from 0"),
        (["generate", "--prompt", "a", "--system", "Be brief."], "only a chat template"),
        (["generate", "--prompt", "\udcff"], "Give it as UTF-8"),
        (["chat"], "has no chat template"),
    ],
)
def test_bad_arguments_are_refused(model, letters, saved, command, words, message):
    done = command(*words, saved(model, letters))

    assert (done.status, done.out) == (2, "")
    assert message in done.err


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_piped_chat_remembers_until_cleared(model, chatty, saved, command, monkeypatch, encoding, end):
    piped = end.join(["Hi", "", "Why?", "/clear", "Hi", "/exit", "Unread"]).encode(encoding)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))

    done = command("chat", saved(model, chatty), "--greedy", "--max-new-tokens", 8, "--system", "Obey")

    opening = "<system>Obey;<user>Hi;<assistant>"
    first = stock_reply(model, opening, 8)
    second = stock_reply(model, f"{opening}{first};<user>Why?;<assistant>", 8)
    assert (done.status, done.out) == (0, f"{first}\n{second}\n{first}\n")


@pytest.mark.parametrize("mishap", [KeyboardInterrupt, "é"])
def test_ctrl_c_or_a_refused_message_does_not_end_a_typed_chat(
    model, chatty, saved, command, monkeypatch, mishap
):
    monkeypatch.setattr("sys.stdin", Mock(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", Mock(side_effect=[mishap, "Hi", EOFError]))

    done = command("chat", saved(model, chatty), "--greedy", "--max-new-tokens", 8)

    assert done.status == 0
    assert stock_reply(model, "<user>Hi;<assistant>", 8) in done.out


def test_a_long_chat_drops_its_oldest_exchanges_and_keeps_the_system_message(sharp_model, chatty, saved):
    model = sharp_model(len(LETTERS), "llama", context=80)
    conversation = chat(saved(model, chatty), system="Obey", greedy=True, max_new_tokens=8)

    replies = [conversation.reply(message) for message in "ABCD"]

    assert replies[3] == stock_reply(
        model, f"<system>Obey;<user>C;<assistant>{replies[2]};<user>D;<assistant>", 8
    )
    assert [message["content"] for message in conversation.messages[2::2]] == replies


def test_an_interrupted_turn_is_forgotten(model, chatty, saved):
    def interrupt(piece):
        raise KeyboardInterrupt

    conversation = chat(saved(model, chatty), greedy=True, max_new_tokens=8)
    with pytest.raises(KeyboardInterrupt):
        conversation.reply("No", on_text=interrupt)

    assert conversation.reply("Hi") == stock_reply(model, "<user>Hi;<assistant>", 8)
