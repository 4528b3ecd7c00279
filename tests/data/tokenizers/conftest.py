import io
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tiktoken

from samestep.data.tokenizers import chars_tokenizer, load_tokenizer
from samestep.errors import InputError

PROSE = topics["specialnames"][:40_000]
TEXTS = [
    PROSE[:3000],
    "",
    " ",
    " opens with a space",
    "two  spaces, trailing  \n\n\ttab\r\nIt's DON'T camelCase   \n",
    "1234567 + 89.01",
    "你好，世界 🙂 café ﬁ\u2028",
    "<0x41> is no byte, and <sep> is one piece",
]
CL100K_PATTERN = (
    r"""'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"""
    r"""|\s++$|\s*[\r\n]|\s+(?!\S)|\s"""
)
LOSSLESS = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
SENTENCEPIECES = {
    "bpe": {"model_type": "bpe", **LOSSLESS},
    "unigram": {"model_type": "unigram", **LOSSLESS},
    "unigram-normalizing": {"model_type": "unigram"},
    "bpe-with-symbols": {"model_type": "bpe", "user_defined_symbols": ["<sep>"], "add_dummy_prefix": False},
}
KINDS = ["bytes", "chars", "gpt2", "tiktoken:tiny", *SENTENCEPIECES, "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.fixture(scope="session")
def prose():
    return PROSE


@pytest.fixture(scope="session")
def texts():
    return TEXTS


@pytest.fixture(scope="session")
def model_files(tmp_path_factory):
    files = {}
    for name, settings in SENTENCEPIECES.items():
        files[name], model = tmp_path_factory.mktemp("pieces") / f"{name}.model", io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.splitlines()),
            model_writer=model,
            vocab_size=700,
            num_threads=1,
            minloglevel=2,
            **settings,
        )
        files[name].write_bytes(model.getvalue())
    return files


@pytest.fixture(scope="session")
def tiny_encoding():
    """As cl100k_base is: its pattern, and unused ids before and between the special tokens."""
    merged = [
        b"  ",
        b"th",
        b"he",
        b" t",
        b"the",
        b" the",
        b"12",
        b"34",
        b"123",
        b"1234",
        b"  \n",
        b"aa",
        b"11",
    ]
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + merged)}
    special = {"<|endoftext|>": 300, "<|endofprompt|>": 305}
    return tiktoken.Encoding("tiny", pat_str=CL100K_PATTERN, mergeable_ranks=ranks, special_tokens=special)


@pytest.fixture(scope="session")
def load(model_files, tiny_encoding):
    loaded = {"chars": chars_tokenizer(sorted(set(PROSE + "".join(TEXTS) + "<|>/")))}

    def load(kind):
        if kind not in loaded:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(tiktoken, "list_encoding_names", lambda: ["tiny"])
                patch.setattr(tiktoken, "get_encoding", lambda name: tiny_encoding)
                try:
                    loaded[kind] = load_tokenizer(model_files.get(kind, kind))
                except InputError as error:
                    if kind != "gpt2" and "/" not in kind:
                        raise
                    pytest.skip(str(error))
        return loaded[kind]

    return load


@pytest.fixture(params=KINDS)
def tokenizer(request, load):
    return load(request.param)
