"""YAML as people mean it: `3e-4` is a number, while `no`, `007` and dates stay text."""

import re
from typing import Any, ClassVar

import yaml

from samestep.config.decoding import decode
from samestep.errors import InputError, first_line

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*(_\d+)*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}
MAX_DEPTH = 32
MAX_VALUES = 10_000

# PyYAML ends a line at each of these, and no editor does. Private-use characters stand in for them.
_SEPARATORS, _STAND_INS = "\x85\u2028\u2029", "\U0010fffb\U0010fffc\U0010fffd"
_HINTS = {
    r"character '\t'": "Indent with spaces, not tabs.",
    "escape": "Write a path with forward slashes, or in single quotes.",
}


class _TooMany(Exception):
    pass


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]
    yaml_constructors: ClassVar[dict[Any, Any]] = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag != "tag:yaml.org,2002:binary"  # run.json could not hold bytes
    }
    keep_blanks = True
    _values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise _TooMany
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        if not self.keep_blanks:
            node.value = [pair for pair in node.value if pair[1].value or not pair[1].tag.endswith(":null")]
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        return super().construct_scalar(node).translate(str.maketrans(_STAND_INS, _SEPARATORS))


for _tag, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$", re.ASCII), None)


def parse_yaml(text: str | bytes, origin: str, *, keep_blanks: bool = True) -> Any:
    """The value that `text` spells. Bytes are decoded as a data file's are. `origin` names it in errors.

    A key with nothing after its colon is null, or without `keep_blanks` is left out.
    """
    text = text if isinstance(text, str) else "".join(decode([text], origin))
    try:
        loader = _Loader(text.translate(str.maketrans(_SEPARATORS, _STAND_INS)))
        loader.keep_blanks = keep_blanks
        node = loader.get_single_node()
        if node is None:
            return None
        _check(node)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "".join(f" {hint}" for sign, hint in _HINTS.items() if sign in str(error))
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{origin}, line {number}: {text[error.position]!r} is not text. Remove it."
        ) from None
    except RecursionError:
        raise InputError(f"{origin}: nested more than {MAX_DEPTH} levels deep.") from None
    except _TooMany:
        raise InputError(f"{origin}: holds more than {MAX_VALUES:,} values. Name files by a glob.") from None
    except (ValueError, LookupError, AttributeError) as error:  # a value that does not fit its !!tag
        raise InputError(f"{origin}: not valid YAML: {first_line(error):.100}.") from None


def _check(root: yaml.Node) -> None:
    """Aliases let a short file stand for an endless value, so count it as it would be expanded."""
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        if not pending:
            return
    raise _TooMany


def _refuse_repeats(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
