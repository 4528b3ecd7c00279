import pytest

from samestep.config.yaml_values import parse_yaml
from samestep.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_means_the_same_however_it_was_saved(encoding):
    text = "# “mine”\r\n\r\na: données/é.txt\r\nb: [3e-4, 007, None, no, 2024-01-02, 1_000]\r\n"
    expected = {"a": "données/é.txt", "b": [3e-4, "007", "None", "no", "2024-01-02", 1000]}
    assert parse_yaml(text.encode(encoding), "mine.yaml") == expected


def test_only_what_editors_take_for_a_line_ending_ends_a_line():
    assert parse_yaml('a: x\u2028 y\nb: "x \x85y" # c\u2029d', "mine.yaml") == {
        "a": "x\u2028 y",
        "b": "x \x85y",
    }


def test_a_merged_key_may_be_set_again():
    assert parse_yaml("a: &a {x: 1}\nb: {c: &c {<<: *a, x: 2}}\nd: {<<: *c}", "mine.yaml")["d"] == {"x": 2}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
REFUSED = {
    "tab": ("a:\n\tb: 1", "line 2.*Indent with spaces"),
    "backslash": (r'a: "C:\data"', "forward slashes"),
    "control": ("a: 1\nb: \x07", "line 2"),
    "tag": ("a: !!int many", "not valid YAML"),
    "deep": ("[" * 40 + "]" * 40, "nested more than 32"),
    "cycle": ("&a [*a]", "nested more than 32"),
    "long": ("- 1\n" * 200_000, "more than 10,000 values"),
    "aliases": (BOMB, "more than 10,000 values"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_a_recipes_yaml_is_refused_with_the_cause(case):
    text, message = REFUSED[case]
    with pytest.raises(InputError, match=rf"mine\.yaml.*{message}"):
        parse_yaml(text, "mine.yaml")
