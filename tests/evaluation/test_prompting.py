import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.data.tokenizers import from_transformers
from samestep.inference.prompting import Prompter

texts = st.lists(
    st.sampled_from([" ", "  ", "\n", " the", "name", " .", "é", "日本", "🙂", " 🙂"]), max_size=8
).map("".join)


@pytest.fixture(scope="module", params=["byte_tokenizer", "piece_tokenizer"])
def prompter(request):
    return Prompter(request.getfixturevalue(request.param))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(prompt=texts, text=texts)
def test_streamed_pieces_spell_the_text_with_its_spaces_and_whole_characters(prompter, prompt, text):
    before, ids = prompter.text_ids(f"{prompt}1"), prompter.text_ids(f"{prompt}1{text}")

    assert "".join(prompter.continuation(before, ids[len(before) :])) == text


def test_a_piece_comes_as_soon_as_it_is_whole(byte_tokenizer):
    tokens = iter(byte_tokenizer.encode("é!?"))
    pieces = Prompter(byte_tokenizer).continuation(byte_tokenizer.encode("a"), tokens)

    assert next(pieces) == "é"
    assert len(list(tokens)) == 2


def test_bytes_that_are_no_character_are_shown_as_such(byte_tokenizer):
    first_byte, _ = byte_tokenizer.encode("é")
    [letter] = byte_tokenizer.encode("a")

    pieces = Prompter(byte_tokenizer).continuation([letter], [first_byte, letter, first_byte])

    assert "".join(pieces) == b"\xc3a\xc3".decode(errors="replace")


def prompter_with(tokenizer, template):
    stock = tokenizer.hf()
    stock.add_tokens(["<closed>"], special_tokens=True)
    stock.chat_template = "{% for m in messages %}" + template + "{{ eos_token }}{% endfor %}"
    return Prompter(from_transformers(stock, "test")), stock


def test_an_answer_lacks_the_token_that_closes_its_words(byte_tokenizer):
    prompter, stock = prompter_with(
        byte_tokenizer, "{{ m.content }}{{ '<closed>' if m.role == 'assistant' }}"
    )
    tokens = stock.encode("Hmm<closed>Yes.<closed>", add_special_tokens=False)
    assert "".join(prompter.answer([65], tokens)) == "Hmm<closed>Yes."


def test_a_template_that_takes_only_parts_is_prompted_with_them(byte_tokenizer):
    prompter, stock = prompter_with(byte_tokenizer, "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert (
        stock.decode(prompter.chat_ids([{"role": "user", "content": "Ready?"}])) == f"Ready?{stock.eos_token}"
    )
