import gzip
import tracemalloc

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from samestep.config.decoding import decode
from samestep.data.reading import content_hash, find_files, read_documents, read_records
from samestep.errors import InputError
from tests.fuzzing import fuzzed

TEXT = "ascii " * 30 + "\nA café, 5 €\n\n  “end” é"


def texts(path, field=None):
    return ["".join(document) for document in read_documents(path, field)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_text_file_is_one_document_however_it_was_saved(write, small_blocks, capsys, encoding, ending):
    assert texts(write("a.txt", TEXT.replace("\n", ending).encode(encoding))) == [TEXT]
    assert ("Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


def test_a_carriage_return_inside_a_line_is_content(write, small_blocks):
    text = "first\n" + "progress\r" * 20
    assert texts(write("a.log", text)) == [text]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\n、表示".encode("shift_jis"), "line 2: the byte 0x81.*Save it as UTF-8"),
        (("é" + " and so on" * 30 + "\n\n").encode() + b"\xe9 ", "line 3: the byte 0xE9"),
        ("é你".encode()[:-1], "damaged"),
        ("text".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
    ],
)
def test_bytes_that_could_be_misread_are_refused(write, content, message):
    with pytest.raises(InputError, match=message):
        texts(write("a.txt", content))


@pytest.mark.parametrize(("text", "encoding"), [("Привет, мир", "cp1251"), ("你好，世界", "gbk")])
def test_another_script_is_quoted_as_it_was_read_on_any_rank(write, capsys, monkeypatch, text, encoding):
    monkeypatch.setenv("RANK", "1")
    [read] = texts(write("a.txt", text.encode(encoding)))
    assert f"(cp1252), which gives {read!r}. If that is garbled, set the" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["Il a été “créé”…", "Hääyöaie, sanoi äiti: älä päätä säätää yötä"])
def test_western_text_is_read_however_many_accents_it_has(write, line):
    text = f"{line}\n" * 30
    assert texts(write("a.txt", text.encode("cp1252"))) == [text]


@pytest.mark.parametrize(
    "text", ["é", "été à Noël", "Größe;Maß\n½;¾", "£5 ±2° µm", "Hyvää päivää", "5\xa0km"]
)
def test_a_guess_is_named_with_its_line_however_late_it_comes(write, small_blocks, capsys, text):
    text = "ascii\n" * 100 + text
    assert texts(write("a.txt", text.encode("cp1252"))) == [text]
    assert (
        "a.txt, line 101: not UTF-8, so its encoding is guessed to be Windows-1252" in capsys.readouterr().err
    )


@fuzzed(200)
@given(
    text=st.text("ab \n\x1béÃ©Ж語上🙂\u0700\u20dc", max_size=12),
    times=st.integers(1, 200),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    marked=st.booleans(),
)
def test_unicode_is_never_guessed_at_however_odd(write, small_blocks, capsys, text, times, encoding, marked):
    mark = "\ufeff" if marked or encoding != "utf-8" else ""
    assert texts(write("a.txt", (mark + text * times).encode(encoding))) == [text * times]
    assert not capsys.readouterr().err


def test_a_piped_line_is_decoded_before_the_next_has_come():
    lines = iter(["Grüße\n".encode(), b"unread\n"])
    assert (next(decode(lines, "input")), *lines) == ("Grüße\n", b"unread\n")


def test_piped_utf_16_is_read_though_its_lines_end_inside_a_character():
    assert "".join(decode("Grüße\nb\n".encode("utf-16").splitlines(True), "input")) == "Grüße\nb\n"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "Привет"), ("gbk", "你好"), ("shift_jis", "表示"), ("cp1250", "żółć"), ("utf-16-be", "é a")],
)
@pytest.mark.parametrize("form", ["txt:%s", "csv:text\n%s\n", 'jsonl:{"text": "%s"}'])
def test_an_encoding_that_is_named_is_used_with_no_warning(write, capsys, encoding, text, form):
    suffix, _, content = form.partition(":")
    documents = read_documents(write(f"a.{suffix}", (content % text).encode(encoding)), encoding=encoding)
    assert ["".join(document) for document in documents] == [text]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("encoding", "message"), [("utf-8", "0xE9 is not valid utf-8"), ("utf-16", "BOM")])
def test_an_encoding_that_is_named_is_never_replaced_by_a_guess(write, encoding, message):
    with pytest.raises(InputError, match=message):
        list(next(read_documents(write("a.txt", b"caf\xe9"), encoding=encoding)))


def test_json_under_another_name_is_records_unless_the_name_says_text(write):
    content = '{"text": "a"}\n{"text": null}\n'
    assert texts(write("part-0.gz", gzip.compress(content.encode()))) == ["a", ""]
    assert texts(write("a.txt", content)) == [content]
    assert texts(write("a.txt", content), "text") == ["a", ""]


def test_a_field_that_is_absent_or_no_text_is_refused(write):
    with pytest.raises(InputError, match=r"line 1: no field `text` among id, texts\. Did you mean texts"):
        texts(write("a.jsonl", '{"id": 1, "texts": "a"}'))
    with pytest.raises(InputError, match="`id` should be text, but is 1"):
        texts(write("a.jsonl", '{"id": 1}'), "id")


def test_a_folder_gives_its_data_in_the_order_of_their_numbers(write, tmp_path):
    data = [write(f"my données [1]/{name}", "") for name in ("part-2.jsonl", "part-10.jsonl", "sub/a.jsonl")]
    for litter in (
        ".DS_Store",
        "._part-2.jsonl",
        ".git/x.jsonl",
        "__MACOSX/a.jsonl",
        "Thumbs.db",
        "README.md",
    ):
        write(f"my données [1]/{litter}", "")
    folder = tmp_path / "my données [1]"
    (folder / "sub" / "loop").symlink_to(folder)

    assert find_files(folder) == data
    assert find_files(f"{folder}/*.jsonl") == data[:2]


@pytest.mark.parametrize(
    ("path", "message"),
    [("stroy.txt", "Did you mean story.txt"), ("*.csv", "no file matches"), ("empty", "holds no files")],
)
def test_a_path_with_no_files_is_refused(write, tmp_path, monkeypatch, path, message):
    write("story.txt", "")
    write("empty/.keep", "")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        find_files(path)


def test_the_hash_follows_content_alone(write):
    assert content_hash(write("a", "1")) == content_hash(write("b", "1")) != content_hash(write("c", "2"))


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", 'text\n"')]
)
def test_a_record_past_the_limit_is_refused(write, name, start):
    packed = zstandard.compress(start.encode()) + zstandard.compress(b"a" * (1 << 20)) * 10_000
    with pytest.raises(InputError, match="a record of over 67,108,864 characters"):
        list(read_records(write(f"{name}.zst", packed)))


@pytest.mark.parametrize("depth", [100, 100_000])
@pytest.mark.parametrize("form", ["%s", "[%s]"])
def test_nesting_past_the_limit_is_refused(write, depth, form):
    assert list(read_records(write("a.json", form % f'{{"a": {"[" * 99}{"]" * 99}}}')))
    with pytest.raises(InputError, match="nested more than 100 levels"):
        list(read_records(write("a.json", form % f'{{"a": {"[" * depth}{"]" * depth}}}')))


@pytest.mark.parametrize(("name", "start", "end"), [("a.txt", "", ""), ("a.json", "[", '{"text": ""}]')])
def test_a_large_file_with_no_line_break_is_never_held_whole(write, name, start, end):
    path = write(name, start + f'{{"text": "{"a" * 8000}"}},' * 4000 + end)
    tracemalloc.start()
    characters = sum(len(piece) for document in read_documents(path) for piece in document)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert characters >= 32_000_000 > 3 * peak
