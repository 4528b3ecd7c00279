"""YAML as people mean it: `3e-4` is a number, while `no`, `007` and dates stay text."""

import re
from typing import Any, ClassVar

import yaml

from samestep.errors import InputError

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*(_\d+)*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}
MAX_DEPTH = 32
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is set twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """The value that `text` spells. Bytes may be UTF-8 or UTF-16. `origin` names it in errors."""
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        _check_size(node, origin)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{origin}: byte {error.position} is not text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{origin}: nested more than {MAX_DEPTH} levels deep.") from None


def _check_size(root: yaml.Node, origin: str) -> None:
    """Aliases let a short file stand for an endless value, so count it as it would be expanded."""
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
    raise InputError(f"{origin}: holds more than {MAX_VALUES:,} values.")
