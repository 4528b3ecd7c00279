import pickle
import subprocess
import sys

import pytest
import sentencepiece
from transformers import AutoConfig, AutoTokenizer

from samestep.data.tokenizers import (
    chars_tokenizer,
    from_transformers,
    load_tokenizer,
    tiktokens,
)
from samestep.data.tokenizers.encoders import TiktokenEncoder
from samestep.errors import InputError
from samestep.model.opening import warn_if_overruled


def test_an_export_gives_the_same_ids_and_is_the_same_tokenizer(tokenizer, texts, tmp_path):
    AutoConfig.for_model("llama").save_pretrained(tmp_path)
    tokenizer.save(tmp_path)
    stock, reloaded = AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(tmp_path)

    expected = [stock.encode(text) for text in texts]
    assert [tokenizer.encode(text) for text in texts] == expected
    assert [reloaded.encode(text) for text in texts] == expected
    assert (reloaded.fingerprint, reloaded.separator) == (tokenizer.fingerprint, tokenizer.separator)
    assert reloaded.vocab_size == tokenizer.vocab_size == len(stock)


def test_text_that_spells_a_special_token_stays_text_in_a_worker_too(tokenizer):
    text = "a<|endoftext|>b</s><s> <|im_end|>"
    ids = tokenizer.encode(text)
    stock = tokenizer.hf()

    assert not set(ids) & ({*stock.all_special_ids, tokenizer.separator} - {stock.unk_token_id})
    assert tokenizer.separator not in ids
    tokenizer.decode(ids)  # what was cached on the way must not travel
    assert pickle.loads(pickle.dumps(tokenizer)).encode(text) == ids


@pytest.mark.parametrize("kind", ["bytes", "chars", "gpt2", "tiktoken:tiny", "bpe", "unigram"])
def test_text_comes_back_from_its_ids(load, texts, kind):
    assert [load(kind).decode(load(kind).encode(text)) for text in texts] == texts


def test_sentencepiece_itself_gives_the_same_ids(load, model_files, texts):
    texts = [*texts[1:], " ".join(texts[0].replace("*", "").split()), "</s> and <s>"]
    for kind, path in model_files.items():
        native = sentencepiece.SentencePieceProcessor(model_file=str(path))
        assert [load(kind).encode(text) for text in texts] == native.encode(texts), kind
        assert load(kind).separator == native.eos_id()


@pytest.mark.parametrize("name", ["sentencepiece_test_model.model", "open_llama_4w_cn_vocab_wudao15.model"])
def test_published_sentencepiece_models_keep_their_ids(samples, texts, name):
    texts = [*texts[1:], (samples / "tinyshakespeare.txt").read_text()[:20_000]]
    tokenizer = load_tokenizer(samples / name)
    native = sentencepiece.SentencePieceProcessor(model_file=str(samples / name))
    assert [tokenizer.encode(text) for text in texts] == native.encode(texts)


def test_a_tiktoken_encoding_keeps_its_ids(load, tiny_encoding, texts):
    stock = load("tiktoken:tiny").hf()
    for text in [*texts, "<|endofprompt|>x<|endoftext|>"]:
        assert stock.encode(text) == tiny_encoding.encode(text, allowed_special="all")
    assert load("tiktoken:tiny").separator == 300


def test_gpt2_is_one_tokenizer_by_any_name_and_encodes_through_tiktoken(load, texts):
    ours, hubs = load("gpt2"), load("openai-community/gpt2")
    stock = AutoTokenizer.from_pretrained("openai-community/gpt2")

    assert ours.fingerprint == hubs.fingerprint
    assert isinstance(ours.encoder, TiktokenEncoder)
    assert [ours.encode(text) for text in texts] == [stock.encode(text) for text in texts]
    assert (ours.vocab_size, ours.separator) == (50257, 50256)


def test_gpt2_is_built_once_and_then_needs_no_hub(load, texts, monkeypatch):
    first = load("gpt2")
    monkeypatch.setattr(tiktokens, "_gpt2_file", pytest.fail)
    again = load_tokenizer("gpt2")

    assert again.files == first.files
    assert [again.encode(text) for text in texts] == [again.hf().encode(text) for text in texts]


@pytest.mark.parametrize("vocabulary", ['{"a": 0, "b": 1, "ab": 2}', '{"a": 0, "b'])
def test_damaged_gpt2_files_are_refused(vocabulary, tmp_path, monkeypatch):
    (tmp_path / "vocab.json").write_text(vocabulary)
    (tmp_path / "merges.txt").write_text("a b\n")
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path))
    monkeypatch.setattr(tiktokens, "_gpt2_file", lambda name: str(tmp_path / name))

    with pytest.raises(InputError, match="not GPT-2's"):
        load_tokenizer("gpt2")


def test_the_separator_is_the_start_token_where_the_tokenizer_adds_one(load):
    stock = load("bpe").hf()
    stock.add_bos_token = True
    adding = from_transformers(stock, "adding")
    assert adding.separator == stock.bos_token_id
    assert adding.encode("text") == load("bpe").encode("text")


def test_fingerprints_follow_content_and_never_change(load):
    assert load("bytes").fingerprint == "bbee1321fcebe7ffd20918b220384425"
    assert chars_tokenizer("ab").fingerprint != chars_tokenizer("ba").fingerprint

    stock = load("bytes").hf()
    stock.chat_template = "{{ messages }}"
    assert from_transformers(stock, "other").fingerprint == load("bytes").fingerprint
    assert from_transformers(stock, "other").hf().chat_template == "{{ messages }}"
    stock.add_tokens(["word"])
    assert from_transformers(stock, "other").fingerprint != load("bytes").fingerprint
    assert from_transformers(stock, "other").encode("word!") == [257, ord("!")]


def test_truncation_left_on_in_a_stock_tokenizer_cuts_nothing(load, prose):
    stock = load("bpe").hf()
    stock("text", truncation=True, max_length=4)
    assert from_transformers(stock, "cutting").encode(prose) == load("bpe").encode(prose)


def test_a_model_type_that_overrules_the_tokenizer_is_warned_of_and_still_reloads(load, tmp_path, capsys):
    warn_if_overruled(load("bpe"), AutoConfig.for_model("llama"))
    assert not capsys.readouterr().err

    config = AutoConfig.for_model("qwen2")
    config.save_pretrained(tmp_path)
    load("bpe").save(tmp_path)
    warn_if_overruled(load("bpe"), config)
    differs = AutoTokenizer.from_pretrained(tmp_path).encode("a text") != load("bpe").encode("a text")
    assert ("PreTrainedTokenizerFast" in capsys.readouterr().err) == differs
    assert load_tokenizer(tmp_path).fingerprint == load("bpe").fingerprint


def test_bytes_and_chars_need_neither_the_hub_nor_transformers(tmp_path):
    script = """
import sys
from samestep.data.tokenizers import chars_tokenizer, load_tokenizer
assert load_tokenizer("bytes").encode("é") == [0xC3, 0xA9]
chars_tokenizer("ab").save(sys.argv[1])
assert not {"transformers", "torch", "huggingface_hub"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_chars_refuses_a_character_it_lacks_after_reloading_too(tmp_path):
    chars_tokenizer("ba").save(tmp_path)
    assert load_tokenizer(tmp_path).encode("ab") == [1, 0]
    with pytest.raises(InputError, match="no token for '🙂'"):
        load_tokenizer(tmp_path).encode("a🙂")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("chars", "takes its alphabet"),
        ("tiktoken:cl100k", "cl100k_base"),
        ("missing.model", "no file or folder"),
        ("./missing", "no file or folder"),
        ("./config-only", "holds no tokenizer files"),
        ("./broken", "cannot load"),
        ("cut.model", "not a whole SentencePiece model"),
        ("broken/tokenizer.json", "name its folder"),
    ],
)
def test_what_is_no_tokenizer_is_refused(model_files, tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    AutoConfig.for_model("llama").save_pretrained("config-only")
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "tokenizer.json").write_text('{"model":')
    (tmp_path / "cut.model").write_bytes(model_files["bpe"].read_bytes()[:3000])
    with pytest.raises(InputError, match=message):
        load_tokenizer(spec)
