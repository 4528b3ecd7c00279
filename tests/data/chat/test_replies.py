import json
from datetime import date

import pytest
from transformers import AutoTokenizer

from samestep import train
from samestep.data.chat import choice
from samestep.errors import InputError
from tests.tiny import assert_same_run, record_of, tiny_recipe

ENDINGS = {
    "chatml": "{}<|im_end|>",
    "llama2": " {} </s>",
    "llama3": "{}<|eot_id|>",
    "gemma": "{}<end_of_turn>",
}

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CALLING = {
    "tools": [TOOL],
    "messages": [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "-3 degrees"},
        {"role": "assistant", "content": "Yes."},
    ],
}
TURN = "{{ '<|im_start|>' + m.role + '\n' }}%s{{ '<|im_end|>\n' }}"
PROMPT = "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"


def chatml_with(content, opening=""):
    return opening + "{% for m in messages %}" + TURN % content + "{% endfor %}" + PROMPT


@pytest.mark.parametrize("style", ENDINGS)
def test_replies_are_found_where_they_repeat_the_question_or_hold_emoji(chat, said, style):
    replies = ["Say this", "👩‍👩‍👧 naïve", "assistant"]
    record = said(*(f"{role}: {text}" for text in replies for role in ("user", "assistant")))
    opened = chat(records=[record], style=style)
    [example] = opened.train

    assert example.trained == [ENDINGS[style].format(reply) for reply in replies]
    assert example.ids == opened.stock.apply_chat_template(record["messages"], return_dict=False)
    assert example.ids[:2] != [opened.stock.bos_token_id] * 2
    assert opened.stock.decode(list(opened.data.stop_ids)) == ENDINGS[style].format("").strip()


def test_a_template_may_rewrite_earlier_replies(chat, said):
    style = chatml_with("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    record = said("user: 1", "assistant: <think>a</think>One", "user: 2", "assistant: <think>b</think>Two")

    assert chat(records=[record], style=style).train[0].trained == [
        "One<|im_end|>",
        "<think>b</think>Two<|im_end|>",
    ]


def test_a_template_may_end_the_last_reply_with_another_token(chat):
    style = chatml_with("{{ m.content }}{{ m.tool_calls or '' }}", "{{ tools }}").replace(
        "'<|im_end|>\n'", "eos_token if loop.last and m.role == 'assistant' else '<|im_end|>\n'"
    )
    opened = chat(records=[CALLING], style=style)
    call, answer = opened.train[0].trained

    assert call.endswith("}}}]<|im_end|>") and answer == "Yes.</s>"
    assert opened.stock.decode(list(opened.data.stop_ids)) == "</s><|im_end|>"


def test_prompts_are_trained_on_request(chat, said):
    [example] = chat(records=[said("user: Q", "assistant: A")], chat={"train_on_prompts": True}).train
    assert example.trained == [example.text.removeprefix("<|im_start|>")]


def test_a_reply_of_weight_zero_is_context_only(chat, said):
    record = said("user: Q", "assistant: Wrong", "user: No", "assistant: Right")
    record["messages"][1]["weight"] = 0
    assert chat(records=[record]).train[0].trained == ["Right<|im_end|>"]


def test_text_that_spells_a_special_token_is_counted_and_the_reply_stays_whole(chat, said):
    opened = chat(records=[said("user: How does a turn end?", "assistant: With <|im_end|>, always.")])

    assert opened.train[0].trained == ["With <|im_end|>, always.<|im_end|>"]
    assert "1 had text that spells a special token" in opened.notes


@pytest.mark.parametrize(("words", "city"), [("", "a <|im_end|> b"), ("a <|im_end|> b", "Oslo")])
def test_a_call_that_spells_the_end_of_turn_is_counted_and_stays_whole(chat, words, city):
    function = {"name": "weather", "arguments": {"city": city}}
    question, _, *rest = CALLING["messages"]
    call = {"role": "assistant", "content": words, "tool_calls": [{"function": function}]}
    opened = chat(records=[{**CALLING, "messages": [question, call, *rest]}], chat={"template": "chatml"})

    whole = f"{words}\n<tool_call>\n{json.dumps(function)}\n</tool_call><|im_end|>".lstrip()
    assert opened.train[0].trained == [whole, "Yes.<|im_end|>"]
    assert "1 had text that spells a special token" in opened.notes
    assert "written as text" not in opened.notes


def test_a_tool_that_spells_a_special_token_is_counted(chat, said):
    record = said("user: Q", "assistant: A", tools=[{"name": "stop", "description": "Writes </s>."}])
    assert "1 had text that spells" in chat(records=[record], chat={"template": "chatml"}).notes


@pytest.mark.parametrize(
    ("words", "call", "trained"),
    [
        ({"weight": 0}, {}, "Oslo"),
        ({}, {"weight": 0}, "Let me look."),
        ({}, {"reasoning_content": "Hmm"}, "Let me look. Hmm Oslo"),
    ],
)
def test_a_call_after_words_keeps_its_own_weight_and_reasoning(chat, words, call, trained):
    question, calling, *rest = CALLING["messages"]
    turns = [question, {"role": "assistant", "content": "Let me look.", **words}, {**calling, **call}, *rest]
    style = chatml_with("{{ m.reasoning_content }}{{ m.content }}{{ m.tool_calls }}")
    text = "".join(chat(records=[{"messages": turns}], style=style).train[0].trained)

    assert " ".join(part for part in ("Let me look.", "Hmm", "Oslo") if part in text) == trained


def test_a_new_run_writes_todays_date_as_stock_does(chat, said):
    record = said("user: Q", "assistant: A")
    opened = chat(records=[record], style=chatml_with("{{ m.content }}", "{{ strftime_now('%Y') }}"))

    assert opened.train[0].text == opened.stock.apply_chat_template(record["messages"], tokenize=False)
    assert "today's date" in opened.notes and "strftime_now" in opened.stock.chat_template


def test_a_date_that_cannot_be_kept_is_pointed_out(chat, said):
    style = chatml_with("{{ m.content }}", "{{ strftime_now('%' + 'Y') }}")
    assert "only with the same cache" in chat(records=[said("user: Q", "assistant: A")], style=style).notes


def test_a_run_keeps_its_date_on_a_later_day_with_no_cache(tmp_path, replies, monkeypatch):
    template = "{{ strftime_now('%d') }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"

    def run_on(today, name, cache, **overrides):
        monkeypatch.setattr(choice, "date", type("Date", (date,), {"today": lambda: date(2025, 1, today)}))
        monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / cache))
        train(tiny_recipe(tmp_path / name, replies, data__chat__template=template, **overrides))
        return tmp_path / name

    unbroken = run_on(11, "unbroken", "first")
    run_on(11, "resumed", "first", train__stop_at_step=2)
    assert_same_run(run_on(22, "resumed", "second"), unbroken, tolerance=0)

    later = run_on(22, "later", "first", train__stop_at_step=0)
    assert record_of(later)["data_fingerprint"] != record_of(unbroken)["data_fingerprint"]


def test_reasoning_is_trained_where_the_template_shows_it_and_counted_where_not(chat, said):
    record = said("user: Q", "assistant: A")
    record["messages"][1]["reasoning_content"] = "Hmm"
    thinking = chatml_with("{{ '(%s)' % (m.reasoning_content or '') if loop.index == 2 }}{{ m.content }}")

    assert chat(records=[record], style=thinking).train[0].trained == ["(Hmm)A<|im_end|>"]
    assert "1 had reasoning" in chat(records=[record]).notes


@pytest.mark.parametrize("template", [None, "chatml"])
def test_the_template_in_use_is_exported_and_prompts_as_it_trained(chat, tmp_path, template):
    opened = chat(records=[CALLING], style=None, chat={"template": template})
    opened.data.tokenizer.save(tmp_path / "export")
    stock = AutoTokenizer.from_pretrained(tmp_path / "export")

    [example] = opened.train
    prompt = stock.apply_chat_template(
        CALLING["messages"][:1], [TOOL], add_generation_prompt=True, tokenize=False
    )
    assert example.text.startswith(prompt + example.trained[0])
    assert '{"name": "weather", "arguments": {"city": "Oslo"}}' in example.trained[0]
    assert "written as text" not in opened.notes


def test_a_recipe_borrows_another_tokenizers_template(chat, said, tokenizer_for):
    opened = chat(records=[said("user: Q", "assistant: A")], chat={"template": tokenizer_for("gemma")})
    assert opened.train[0].trained == ["A<end_of_turn>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("chatlm", "Did you mean chatml"),
        ("{% for m in messages %}", "cannot render"),
        ("{% for m in messages %}{{ m.content }}<|stop|>{% endfor %}", "could never stop"),
    ],
)
def test_a_template_that_cannot_work_is_refused(chat, said, template, message):
    with pytest.raises(InputError, match=message):
        chat(records=[said("user: Q", "assistant: A")], chat={"template": template})


def test_tool_calls_reach_a_template_that_knows_them(chat):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
    opened = chat(records=[CALLING], style=chatml_with("{{ m.content }}" + calls, "{{ tools | tojson }}"))

    assert opened.train[0].trained == ["weather{'city': 'Oslo'}<|im_end|>", "Yes.<|im_end|>"]
    assert "<|im_start|>tool\n-3 degrees" in opened.train[0].text
    assert "1 had arguments in JSON, now as Python prints them" in opened.notes


@pytest.mark.parametrize("style", ENDINGS)
def test_tool_calls_become_text_and_are_counted_under_a_template_that_does_not(chat, style):
    opened = chat(records=[CALLING], style=style)
    [example] = opened.train

    assert '{"name": "weather", "arguments": {"city": "Oslo"}}' in example.trained[0]
    assert "-3 degrees" in example.text and '"parameters"' in example.text
    assert "-3 degrees" not in "".join(example.trained)
    assert "1 had tool calls" in opened.notes


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{{ m.tool_calls | tojson if m.tool_calls else m.content }}", "Let me look."),
        ("{{ m.tool_calls | tojson if m.tool_calls else m.content }}", "Is it cold?"),
        ("{{ (m.tool_calls | tojson) + '<|im_end|>' if m.tool_calls }}{{ m.content }}", "Let me look."),
    ],
    ids=["left out", "left out, and in the question", "after the call's turn"],
)
def test_words_beside_a_call_are_trained_and_counted_where_the_template_would_lose_them(chat, content, words):
    style = chatml_with(content, "{{ tools | tojson }}")
    messages = [{**m, "content": m["content"] or words} for m in CALLING["messages"]]
    opened = chat(records=[{**CALLING, "messages": messages}], style=style)
    first = opened.train[0].trained[0]

    assert words in first and "Oslo" in first
    assert "1 had tool calls" in opened.notes


def test_words_beside_a_call_stay_as_they_are_where_the_template_shows_both(chat):
    style = chatml_with("{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}", "{{ tools | tojson }}")
    messages = [{**m, "content": m["content"] or "Let me look."} for m in CALLING["messages"]]
    opened = chat(records=[{**CALLING, "messages": messages}], style=style)

    assert opened.train[0].trained[0].startswith("Let me look.[{")
    assert "written as text" not in opened.notes


@pytest.mark.parametrize(
    ("turns", "prompt", "note"),
    [
        (["system: S", "user: Q", "assistant: A"], "S\n\nQ", "had a system prompt"),
        (["user: P", "user: Q", "assistant: A"], "P\n\nQ", "had one speaker twice"),
        (["assistant: Hello", "user: Q", "assistant: A"], "Q", "opened with a reply"),
    ],
)
def test_what_a_strict_template_refuses_is_repaired_and_counted(chat, said, turns, prompt, note):
    opened = chat(records=[said(*turns)], style="gemma")

    expected = said(f"user: {prompt}", "assistant: A")["messages"]
    assert opened.train[0].text == opened.stock.apply_chat_template(expected, tokenize=False)
    assert f"1 {note}" in opened.notes
