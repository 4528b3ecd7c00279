"""Public instruction files, read here without samestep's readers, under four styles of template."""

import json

import pytest

ENDINGS = {
    "chatml": "{}<|im_end|>",
    "llama2": " {} </s>",
    "llama3": "{}<|eot_id|>",
    "gemma": "{}<end_of_turn>",
}


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def seed_tasks(path):
    for task in lines(path):
        for instance in task["instances"]:
            prompt = task["instruction"] + (f"\n\n{instance['input']}" if instance["input"] else "")
            yield [("user", prompt), ("assistant", instance["output"])]


def completions(path):
    for record in lines(path):
        yield [("user", record["prompt"]), ("assistant", record["completion"].removesuffix("<|endoftext|>"))]


def openai(path):
    for record in lines(path):
        yield [(message["role"], message["content"]) for message in record["messages"]]


def sharegpt(path):
    def turn(message):
        if message["from"] == "function_call":
            call = json.dumps(json.loads(message["value"]), ensure_ascii=False)
            return "assistant", f"<tool_call>\n{call}\n</tool_call>"
        return "assistant" if message["from"] == "gpt" else "user", message["value"]

    for record in json.loads(path.read_bytes()):
        yield [turn(message) for message in record["conversations"]]


FILES = {
    "self_instruct_seed_tasks.jsonl": seed_tasks,
    "self_instruct_t0_common_gen.jsonl": completions,
    "openai_toy_chat.jsonl": openai,
    "sharegpt_fastchat_dummy.json": sharegpt,
    "sharegpt_glaive_toolcall_en.json": sharegpt,
}


@pytest.mark.parametrize("style", ENDINGS)
@pytest.mark.parametrize("name", FILES)
def test_trained_tokens_decode_to_the_replies_and_their_terminators(samples, chat, name, style):
    dialogues = list(FILES[name](samples / name))
    opened = chat(samples / name, style, seq_len=32768)
    examples = opened.train

    shown = str if style == "chatml" else str.strip
    expected = [
        [ENDINGS[style].format(shown(text)) for role, text in dialogue if role == "assistant"]
        for dialogue in dialogues
    ]
    assert sorted(example.trained for example in examples) == sorted(expected)
    assert "dropped" not in opened.notes

    # The others need a change under some of these templates, which know no tools or no system prompt.
    if "glaive" not in name and ("toy" not in name or style in ("chatml", "llama3")):
        conversations = [[{"role": role, "content": text} for role, text in turns] for turns in dialogues]
        stock = opened.stock.apply_chat_template(conversations, return_dict=False)
        assert sorted(example.ids for example in examples) == sorted(stock)


def test_a_real_instruct_tokenizer_trains_replies_and_stops_on_its_end_of_turn(samples, chat):
    from transformers import AutoTokenizer

    try:
        stock = AutoTokenizer.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("the tokenizer cannot be fetched")
    path = samples / "self_instruct_seed_tasks.jsonl"
    opened = chat(path, tokenizer=name, seq_len=2048)

    conversations = [[{"role": role, "content": text} for role, text in turns] for turns in seed_tasks(path)]
    expected = stock.apply_chat_template(conversations, return_dict=False)
    assert sorted(example.ids for example in opened.train) == sorted(expected)
    assert sorted(example.trained[0].strip() for example in opened.train) == sorted(
        f"{messages[1]['content']}<|im_end|>".strip() for messages in conversations
    )
    assert list(opened.data.stop_ids) == [stock.convert_tokens_to_ids("<|im_end|>")]


@pytest.mark.parametrize("style", ["llama2", None])
def test_sentencepiece_trains_the_replies(samples, chat, tokenizer_for, style):
    model = samples / "open_llama_4w_cn_vocab_wudao15.model"
    template = style and f"{tokenizer_for(style)}/chat_template.jinja"
    records = [{"instruction": "你好吗？", "output": "我很好 🙂"}, {"instruction": "Yes", "output": "Yes"}]
    opened = chat(records=records, tokenizer=str(model), chat={"template": template})

    replies = [reply.removesuffix("</s>").strip() for example in opened.train for reply in example.trained]
    assert sorted(replies) == ["Yes", "我很好 🙂"]
    assert all(example.trained[0].endswith("</s>") for example in opened.train)
