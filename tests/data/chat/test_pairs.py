import csv
import json

import pytest

from samestep import InputError, inspect, load_recipe


def turns(*texts, names=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(names, (roles[n % 2], text), strict=True)) for n, text in enumerate(texts)]


def reply(text):
    return {"role": "assistant", "content": text}


HISTORY = "Hi.", "Hello.", "Months?"
SHAREGPT = {"names": ("from", "value"), "roles": ("human", "gpt")}
TRANSCRIPT = "\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: Months?\n\nAssistant:"
WHOLE = {"chosen": turns(*HISTORY, "Twelve."), "rejected": turns(*HISTORY, "Ten.")}
TEXTS = {"chosen": "Twelve.", "rejected": "Ten."}
FORMS = {
    "conversational": {"prompt": turns(*HISTORY), "chosen": [reply("Twelve.")], "rejected": [reply("Ten.")]},
    "implicit": WHOLE,
    "ultrafeedback": {"prompt": "Hi.", **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 8.0},
    "prompt repeated": {"prompt": "Hi.", **WHOLE},
    "prompt in other words": {"prompt": "Greet me.", **WHOLE},
    "with ids": {side: [turn | {"id": side} for turn in WHOLE[side]] for side in WHOLE},
    "rejected copied": {"messages": WHOLE["rejected"], **TEXTS},
    "axolotl": {"messages": turns(*HISTORY), "chosen": reply("Twelve."), "rejected": reply("Ten.")},
    "sharegpt": {
        "conversations": turns(*HISTORY, **SHAREGPT),
        "chosen": {"from": "gpt", "value": "Twelve."},
        "rejected": {"from": "gpt", "value": "Ten."},
    },
    "alpaca": {"instruction": "Months?", "input": "", "history": [["Hi.", "Hello."]], **TEXTS},
    "transcripts": {name: f"{TRANSCRIPT} {text}" for name, text in TEXTS.items()},
    "transcript as prompt": {"prompt": TRANSCRIPT, **TEXTS},
}


def assert_pair(opened, prompt, chosen="Twelve.", rejected="Ten."):
    for side, text in zip(opened.train, (chosen, rejected), strict=True):
        assert side.ids == opened.stock.apply_chat_template([*prompt, reply(text)])["input_ids"]
        assert [words.strip() for words in side.trained] == [f"{text.strip()}<|im_end|>"]


@pytest.mark.parametrize("record", FORMS.values(), ids=FORMS)
def test_each_form_gives_both_whole_conversations_with_only_their_last_reply_trained(chat, record):
    assert_pair(chat(records=[record], kind="preference"), turns(*HISTORY))


def test_plain_strings_become_a_question_and_a_reply(chat):
    assert_pair(chat(records=[{"prompt": "Months?", **TEXTS}], kind="preference"), turns("Months?"))

    record = {"chosen": "The months number twelve.", "rejected": "The months number ten."}
    opened = chat(records=[record], kind="preference")
    assert_pair(opened, turns("The months number"), " twelve.", " ten.")
    assert "1 had no prompt" in opened.notes


def test_a_table_with_names_of_its_own(chat, tmp_path):
    with (path := tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["Question", "good", "bad"], [json.dumps(turns(*HISTORY)), "True", "False"]]
        )
    source = {"path": path, "fields": {"prompt": "question", "chosen": "good", "rejected": "bad"}}
    assert_pair(chat(source, kind="preference"), turns(*HISTORY), "True", "False")


def test_a_pair_that_cannot_be_used_whole_is_counted(chat):
    records = [
        {"prompt": "Months?", **TEXTS},
        {"prompt": "Months?", "chosen": "Ten.", "rejected": "Ten."},
        {"prompt": "Months?", "chosen": "a b " * 100, "rejected": "Ten."},
        {"prompt": "Each side would fit alone, but only just.", **TEXTS},
        {"chosen": turns("Months?", "Twelve."), "rejected": turns("Days?", "Ten.")},
        {"prompt": "Months?", "chosen": "Twelve.", "rejected": ""},
        {"prompt": "", "chosen": "I think yes", "rejected": "I think no"},
        {"messages": turns("Months?", "Nine."), **TEXTS},
    ]
    length = sum(len(side.ids) for side in chat(records=records[:1], kind="preference").train)
    opened = chat(records=records, kind="preference", seq_len=length)

    assert_pair(opened, turns("Months?"))
    for count in (
        "1 dropped: the two replies are the same",
        "2 dropped: the two sides together are longer than data.seq_len",
        "1 dropped: the two sides differ before their last reply",
        "1 dropped: empty reply",
        "1 dropped: empty prompt",
        "1 dropped: its prompt ends with a third reply",
        "1 pairs to train on",
    ):
        assert count in opened.notes


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"question": "How many months?", "chosen": "There are 12.", "rejected": "There are 10."},
            "prompt: question",
        ),
        (TEXTS, "no prompt, and its two sides do not begin alike"),
        ({"messages": turns("Months?", "Ten."), "label": False}, "no chosen and rejected reply"),
        ({"prompt": "Months?", "chosen": True, "rejected": False}, "no chosen and rejected reply"),
    ],
)
def test_what_is_no_pair_is_refused_with_its_line(chat, record, message):
    with pytest.raises(InputError, match=rf"line 1.*{message}"):
        chat(records=[record], kind="preference")


def test_another_row_length_goes_on_with_the_pairs_that_are_unread(jsonl):
    path = jsonl([{"prompt": f"q{number:02}", "chosen": "a", "rejected": "b"} for number in range(12)])
    data = {"kind": "preference", "train": path, "seq_len": 64, "val_fraction": 0}
    phase = {"start": 4, "data": {"seq_len": 128}, "train": {"batch_tokens": 128}}
    recipe = load_recipe(
        {"tokenizer": "bytes", "data": data, "train": {"batch_tokens": 64, "steps": 8}, "phases": phase}
    )

    sides = ["".join(text for text, _ in side) for row in inspect(recipe, rows=8) for side in row.examples()]
    assert len(set(sides)) == len(sides) == 24
