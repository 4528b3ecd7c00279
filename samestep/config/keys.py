"""The recipe's dotted keys, and what to say when one is wrong."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from samestep.config.recipe import Recipe
from samestep.config.section import Section
from samestep.errors import suggestion

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

MAX_QUOTED = 80

# Pydantic's words for these name Python's types.
_REASONS = {
    "model_type": "should be a mapping of keys",
    "dict_type": "should be a mapping of keys",
    "tuple_type": "should be a list",
    "string_type": "should be text",
    "int_from_float": "should be a whole number",
    "int_parsing": "should be a whole number",
    "int_type": "should be a whole number",
    "float_parsing": "should be a number",
    "float_type": "should be a number",
    "bool_parsing": "should be true or false",
    "bool_type": "should be true or false",
    "missing": "should be given",
}

# Other trainers' names, whose nearest spelling here would be the wrong key.
_ELSEWHERE = {
    "learning_rate": "optim.lr",
    "batch_size": "train.batch_tokens",
    "gradient_accumulation_steps": "train.batch_tokens",
    "block_size": "data.seq_len",
    "max_iters": "train.steps",
    "max_grad_norm": "optim.clip",
    "output_dir": "run_dir",
    "out_dir": "run_dir",
    "extend": "extends",
}


def keys_of(
    section: type[Section], prefix: str = ""
) -> Iterator[tuple[str, FieldInfo, type[Section] | None]]:
    """Every dotted key under `section`, its field, and the section that it holds, alone or in a list."""
    for name, field in section.model_fields.items():
        kinds = _kinds(field.annotation)
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
        yield prefix + name, field, inner
        if inner:
            yield from keys_of(inner, f"{prefix}{name}.")


def _kinds(annotation: Any) -> Iterator[Any]:
    yield annotation
    for inner in get_args(annotation):
        yield from _kinds(inner)


# The keys that hold one section, and not a list of them.
SECTIONS = tuple(
    key
    for key, field, inner in keys_of(Recipe)
    if inner and get_origin(field.annotation) is not list and not key.startswith("phases.")
)


def explain(error: ValidationError) -> str:
    """One sentence on the first problem. An unknown key goes first, as it often causes the others."""
    known = [key for key, _, _ in keys_of(Recipe)]
    problems = error.errors()
    for problem in problems:
        if problem["type"] == "extra_forbidden":
            return _unknown(problem, known)
        if problem["type"] == "invalid_key":
            return f"{'.'.join(map(str, problem['loc']))}: unknown key."

    # A union reports each alternative apart.
    first, place = problems[0], _place(problems[0], known)
    reasons = dict.fromkeys(_reason(problem) for problem in problems if _place(problem, known) == place)
    reason = " or ".join(reasons).replace(" or should be ", " or ")

    whole_section = isinstance(first["input"], dict | list) and first["type"] == "value_error"
    quiet = whole_section or first["type"] in ("missing", "too_long")
    found = "" if quiet else f", not {_quoted(first['input'])}"
    return f"{place or 'recipe'}: {reason}{found}."


def _unknown(problem: "ErrorDetails", known: list[str]) -> str:
    *parents, name = [part for part in problem["loc"] if isinstance(part, str)]
    key = ".".join([*parents, name])
    if key == "extends":
        return "extends: is no override. Name that file as the recipe, or write `extends` in the recipe."
    if parents in (["phases"], ["phases", "data"], ["phases", "train"]):
        return (
            f"{key}: unknown key. A phase has a `start`, and may change only data.train, data.seq_len and "
            "train.batch_tokens, each nested under its section."
        )
    if key in known:
        return f"{key}: only an override is written with dots. In a recipe, nest the key under its section."

    return f"{key}: unknown key.{_hint(parents, name, known)}"


def _hint(parents: list[str], name: str, known: list[str]) -> str:
    namesakes = [other for other in known if other.rpartition(".")[2] == name]
    namesakes = [other for other in namesakes if not other.startswith("phases.")]
    if meant := [_ELSEWHERE[name]] if name in _ELSEWHERE else namesakes:
        return f" Did you mean {' or '.join(meant[:3])}?"

    prefix = "".join(f"{parent}." for parent in parents)
    siblings = [other.removeprefix(prefix) for other in known if other.split(".")[:-1] == parents]
    hint = suggestion(name, siblings).replace("mean ", f"mean {prefix}")
    if parents == ["model"]:
        return f"{hint} An architecture's own keys go under model.config."
    if name.isdigit():
        return " A list is set as a whole, as in data.train=[a.txt,b.txt]."
    return hint or " docs/recipe.md lists the keys."


def _place(problem: "ErrorDetails", known: list[str]) -> str:
    """The key, without the name of a union's alternative, and which of its entries if it is a list."""
    names = [part for part in problem["loc"] if isinstance(part, str)]
    while names and ".".join(names) not in known:
        names.pop()
    entries = [f" (entry {part + 1})" for part in problem["loc"] if isinstance(part, int)]
    return ".".join(names) + "".join(entries[:1])


def _reason(problem: "ErrorDetails") -> str:
    if problem["type"] == "too_long":
        return "should have {max_length} values, not {actual_length}".format(**problem["ctx"])
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return _REASONS.get(problem["type"], message)


def _quoted(value: object) -> str:
    text = {"None": "null", "True": "true", "False": "false"}.get(repr(value), repr(value))
    return text if len(text) <= MAX_QUOTED else f"{text[:MAX_QUOTED]}..."
