"""A field that changes what a record means is honoured, or counted. It is never passed over."""

import json

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from samestep.errors import InputError

Q, A = {"role": "user", "content": "Days?"}, {"role": "assistant", "content": "Seven."}
WRONG = {"role": "assistant", "content": "Nine."}
GOOD = {"messages": [Q, A]}
PART = {"type": "text", "text": "Seven."}
CALL = {"name": "tide", "arguments": {"train": False}}


def trained(opened):
    return [example.trained for example in opened.train]


def counts(opened):
    return [note for note in opened.data.notes if "first at" in note]


def test_a_turn_is_context_only_under_each_tools_mark(chat):
    marks = [{"loss": False}, {"train": False}, {"training": "false"}, {"loss_weight": 0}, {"masked": True}]
    marks += [{"weight": "0"}, {"Loss_Mask": 0}, {"weight": 1, "train": False}]
    marks += [{"trainOnTurn": False}, {"loss-weight": 0}, {"exclude": True}, {"should_train": False}]
    marks += [{"include": False}, {"thumbsUp": False}]
    records = [{"messages": [Q, WRONG | mark, Q, A | {"loss": True, "masked": False}]} for mark in marks]
    opened = chat(records=records)

    assert trained(opened) == [["Seven.<|im_end|>"]] * len(marks)
    assert all("Nine." in example.text for example in opened.train)
    assert not counts(opened)


@pytest.mark.parametrize(
    ("style", "ending"), [("chatml", ".\n<|im_end|>"), ("llama3", ".<|eot_id|>")], ids=["as it is", "trimmed"]
)
def test_a_part_of_a_turn_can_be_context_only(chat, style, ending):
    texts = [(" Nine. No: ", 0), ("the", 1), (" wrong", 0), (" class.\n", None)]
    parts = [{"type": "text", "text": text, "weight": weight} for text, weight in texts]
    [example] = chat(records=[{"messages": [Q, {**A, "content": parts}]}], style=style).train

    assert [part.strip(" ") for part in example.trained] == ["the", f"class{ending}"]
    assert "Nine. No: the wrong class." in example.text


def test_a_marked_part_stays_untrained_when_its_turn_is_changed(chat):
    parts = [{"type": "text", "text": "Nine.", "loss": False}, {"type": "text", "text": "Seven."}]
    opened = chat(records=[{"messages": [Q, A, {**A, "content": parts}]}], style="gemma")

    assert trained(opened) == [["Seven.\n\n", "Seven.<end_of_turn>"]]
    assert "now joined" in opened.notes


def test_marks_hold_when_prompts_are_trained(chat):
    record = {"messages": [Q, WRONG | {"weight": 0}, {"role": "user", "content": "Again", "train": False}, A]}
    [example] = chat(records=[record], chat={"train_on_prompts": True}).train

    assert example.trained == [
        "user\nDays?<|im_end|>\n<|im_start|>assistant\n",
        "\n<|im_start|>user\n",
        "<|im_end|>\n<|im_start|>assistant\nSeven.<|im_end|>\n",
    ]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": [Q, WRONG], "label": False}, "marked as not to be trained ('label'"),
        ({"prompt": "Days?", "completion": "Nine.", "label": "False"}, "marked as not to be trained"),
        ({"instruction": "Days?", "output": "Nine.", "kto_tag": False}, "marked as not to be trained"),
        ({"messages": [Q, WRONG], "weight": 0}, "marked as not to be trained"),
        ({"messages": [Q, WRONG], "useForTraining": False}, "marked as not to be trained"),
        ({"messages": [Q, WRONG], "include": False}, "marked as not to be trained ('include'"),
        ({"messages": [Q, WRONG], "thumbs_up": False}, "marked as not to be trained"),
        ({"messages": [Q, WRONG], "exclude_from_training": True}, "marked as not to be trained"),
        ({"messages": [Q, WRONG], "meta": {"Train": False}}, "marked as not to be trained ('meta.train'"),
        ({"messages": [Q, WRONG], "meta": '{"a": {"weight": 0}}'}, "marked as not to be trained"),
        (
            {"instruction": "Q", "instances": [{"output": "A", "label": flag} for flag in (False, True)]},
            "marked as not to be trained",
        ),
        ({"messages": [Q, WRONG], "pixel_values": [[0.5]]}, "comes with media"),
        ({"messages": [Q, WRONG], "imageId": 0}, "comes with media"),
        ({"messages": [Q, A | {"content": [PART | {"image_url": "a.png"}]}]}, "comes with media"),
        ({"messages": [Q, A | {"content": [PART | {"type": "summary_text"}]}]}, "a part of a message"),
        ({"messages": [Q, A | {"content": [PART, PART | {"type": "reasoning_text"}]}]}, "a part of a"),
        ({"messages": [Q, A | {"function_call": CALL | {"train": False}}]}, "one of a turn's tool calls"),
        ({"messages": [Q, WRONG], "loss_mask": [0, 0]}, "a mark other than 0 or 1"),
        ({"messages": [Q, WRONG | {"weight": 0.5}]}, "a mark other than 0 or 1"),
        ({"messages": [Q, WRONG | {"mask": 0}]}, "a mark other than 0 or 1"),
        ({"messages": [Q, WRONG | {"train_detail": [{"end_offset": 2}]}]}, "a mark other than 0 or 1"),
        ({"messages": [Q, WRONG], "images": ["cat.png"]}, "comes with media"),
        ({"messages": [Q | {"audio": {"path": "a.wav"}}, WRONG]}, "comes with media"),
        ({"messages": [Q, WRONG], "chosen": "Seven.", "rejected": "Nine."}, "a preference pair"),
    ],
)
def test_a_record_that_cannot_be_trained_as_it_is_meant_is_dropped_and_counted(chat, record, reason):
    opened = chat(records=[GOOD | {"label": True, "images": []}, record])

    assert trained(opened) == [["Seven.<|im_end|>"]]
    assert [f"1 dropped: {reason}" in count and "line 2" in count for count in counts(opened)] == [True]


def test_a_field_that_means_something_else_can_be_overlooked(chat):
    record = {"instruction": "Mood?", "output": "sad", "label": 0, "id": "a7"}
    opened = chat(records=[record], chat={"ignore_fields": ["Label", "id"]})
    assert (trained(opened), counts(opened)) == ([["sad<|im_end|>"]], [])


@pytest.mark.parametrize(
    "pair",
    [
        {"chosen": {"from": "gpt", "value": "Seven."}, "rejected": {"from": "gpt", "value": "Ten."}},
        {"chosen": "Seven.", "rejected": "Ten."},
        {"chosen": [Q, WRONG, Q, A], "rejected": [Q, WRONG, Q, {**A, "content": "Ten."}]},
    ],
)
def test_of_a_preference_pair_only_the_chosen_reply_is_trained(chat, pair):
    opened = chat(records=[{"conversations": [Q, WRONG, Q], **pair}])

    assert trained(opened) == [["Seven.<|im_end|>"]]
    assert opened.train[0].text == opened.stock.apply_chat_template([Q, WRONG, Q, A], tokenize=False)
    assert "1 had a preference pair" in opened.notes


def test_a_pair_may_be_of_numbers(chat):
    record = {"messages": [Q, WRONG, Q], "chosen": "0", "rejected": "1"}
    assert trained(chat(records=[record])) == [["0<|im_end|>"]]


def test_a_pair_of_no_known_shape_is_refused_with_a_way_to_train_it(chat, jsonl):
    path = jsonl([{"prompt": "Days?", "chosen": "Seven.", "rejected": "Ten."}])
    with pytest.raises(InputError, match="map `chosen`"):
        chat(path)
    assert trained(chat({"path": path, "fields": {"completion": "chosen"}})) == [["Seven.<|im_end|>"]]


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"instruction": "Q", "inptu": "I", "output": "A", "id": 3, "x": " "}, "'inptu', perhaps for input"),
        ({"instruction": "Q", "instances": [{"inptu": "I", "output": "A"}]}, "'inptu', perhaps for input"),
        ({"instruction": "Q", "inptu": "12", "output": "A"}, "'inptu', perhaps for input"),
        (GOOD | {"gut": False, "none": None, "nan": float("nan"), "nulls": {"a": None}}, "'gut'"),
        (GOOD | {"thumbs_up": 0}, "'thumbs_up'"),
        (GOOD | {"meta": {"label": 0}}, "'meta'"),
        ({"messages": [Q, A | {"gut": 0}]}, "'gut'"),
        ({"messages": [Q, A | {"loop": [False]}]}, "'loop'"),
        ({"messages": [Q, A | {"type": "draft"}]}, "'type'"),
        ({"messages": [Q, A | {"thinking": False}]}, "'thinking'"),
        ({"messages": [Q, A | {"value": "Nine."}]}, "'value'"),
        ({"messages": [Q, A | {"content": [PART | {"gut": False}]}]}, "'gut'"),
        (GOOD | {"context": "A calendar."}, "'context'"),
        (GOOD | {"documents": [{"text": "A calendar."}]}, "'documents'"),
        (GOOD | {"\x1b[2J": "text"}, r"'\x1b[2j'"),
        (GOOD | {"chat_template_kwargs": {"enable_thinking": False}}, "'chat_template_kwargs'"),
        (GOOD | {"labels": [True, False]}, "'labels'"),
        ({"messages": [Q, A | {"rating": 2}]}, "'rating'"),
        (GOOD | {"reward": -1.5}, "'reward'"),
        ({"messages": [Q, A | {"reasonning": "Count."}]}, "'reasonning', perhaps for reasoning"),
    ],
)
def test_a_field_that_is_left_unused_is_named(chat, record, named):
    assert [f"({named})" in count for count in counts(chat(records=[record]))] == [True]


@pytest.mark.parametrize(
    "turns",
    [
        [A | {"tool_calls": [CALL | {"failed": True}]}],
        [A | {"tool_calls": [{"function": CALL | {"failed": 1}}]}],
        [A, {"role": "assistant", "tool_calls": [CALL], "failed": True}],
        [A | {"tool_calls": [CALL]}, {"role": "tool", "content": "high", "failed": True}, A],
    ],
)
def test_a_field_of_a_call_is_named_though_its_turn_is_changed(chat, turns):
    opened = chat(records=[{"messages": [Q, *turns]}])
    assert "left unused ('failed')" in opened.notes
    assert '"arguments": {"train": false}' in opened.train[0].trained[0]


def test_fields_that_come_together_share_a_note(chat):
    usual = GOOD | {"turns": 1, "safe": True, "source": "web"}
    together, rare = counts(chat(records=[usual, usual | {"gut": False}, usual]))
    assert "3 had fields of a record that are left unused ('turns'; 'safe'; 'source')" in together
    assert "('gut')" in rare and "line 2" in rare


def test_a_turns_field_is_unused_only_if_the_template_does_not_show_it(chat):
    template = "{% for m in messages %}{{ m.mood }}:{{ m.content + eos_token }}{% endfor %}"
    opened = chat(records=[{"messages": [Q | {"mood": 3, "endfor": 4}, A]}], chat={"template": template})
    assert opened.train[0].text.startswith("3:Days?")
    assert ["('endfor')" in count for count in counts(opened)] == [True]


def test_a_mark_within_a_turns_metadata_is_honoured(chat):
    opened = chat(records=[{"messages": [Q, WRONG | {"metadata": {"train": False}}, Q, A]}])
    assert trained(opened) == [["Seven.<|im_end|>"]]


def test_a_mapped_field_wins_over_one_of_the_standard_name(chat, jsonl):
    path = jsonl([{"messages": [Q | {"said": "Days?"}, WRONG | {"said": "Seven."}]}])
    opened = chat({"path": path, "fields": {"content": "said"}})
    assert trained(opened) == [["Seven.<|im_end|>"]]
    assert "left unused ('content')" in opened.notes


@pytest.mark.parametrize(
    "part", [{"type": "reasoning_text", "text": "Count."}, {"type": "thinking", "thinking": "Count."}]
)
def test_a_part_that_is_reasoning_is_not_taken_for_the_reply(chat, part):
    records = [{"messages": [Q, A | {"content": [part, PART]}]}]
    template = (
        "{% for m in messages %}{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
        "{{ m.content + eos_token }}{% endfor %}"
    )
    assert trained(chat(records=records, chat={"template": template})) == [
        ["<think>Count.</think>Seven.</s>"]
    ]

    opened = chat(records=records)
    assert trained(opened) == [["Seven.<|im_end|>"]]
    assert "reasoning that the template leaves out" in opened.notes


def test_arguments_under_another_name_are_trained(chat):
    call = {"role": "assistant", "tool_calls": [{"name": "tide", "parameters": {"at": "N"}}]}
    opened = chat(records=[{"messages": [Q, call]}], chat={"template": "chatml"})
    assert '{"name": "tide", "arguments": {"at": "N"}}' in opened.train[0].trained[0]


def using(name, arguments, result):
    properties = {key: {"type": "string"} for key in arguments}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "tools": [{"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}],
        "messages": [Q, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}, A],
    }


def test_a_record_gives_the_same_rows_from_jsonl_parquet_and_the_hub(chat, jsonl, tmp_path):
    records = [
        using("tide", {"port": "N", "day": "2024-01-02"}, "high"),
        using("write", {"content": "text", "where": {"line": 3}}, "done"),
        using("time", {}, "noon"),
        {"messages": [Q, WRONG | {"weight": 0}, Q, A]},
        {"instruction": "Days?", "output": "Seven."},
    ]
    path = jsonl(records)
    (tmp_path / "set").mkdir()
    pq.write_table(pyarrow.json.read_json(path), parquet := tmp_path / "set" / "train.parquet")

    sources = [path, parquet, {"hub": str(tmp_path / "set")}]
    lines, *tables = [chat(source, seq_len=1024, chat={"template": "chatml"}) for source in sources]
    assert len(lines.train) == len(records)
    for table in tables:
        assert table.train == lines.train
        assert "3 had a call, a tool or a result to which its table gave nulls" in table.notes


def test_a_null_argument_is_kept_where_the_file_can_tell_that_it_is_meant(chat, jsonl, tmp_path):
    record = using("tide", {"port": None}, "high")
    spelt = json.loads(json.dumps(record).replace('{"port": null}', r'"{\"port\": null}"'))
    pq.write_table(pa.Table.from_struct_array(pa.array([spelt])), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps([record]))

    for source in (jsonl([record]), tmp_path / "a.json", tmp_path / "a.parquet"):
        assert '{"port": null}' in chat(source, chat={"template": "chatml"}).train[0].trained[0]


def test_a_reply_within_a_prompt_is_only_context():
    from samestep.data.chat.meaning import meaning_of

    turns = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)
    ]
    [conversation], notes = meaning_of({"prompt": turns[:3], "completion": turns[3:]}, {})
    assert [message.get("weight") for message in conversation.messages] == [None, 0, None, None]
    assert notes == ["had a reply within its prompt, which is only context"]
