"""Writes docs/recipe.md from the typed recipe. Run `python -m samestep.config.reference` in a clone."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from samestep.config.keys import SECTIONS, keys_of
from samestep.config.recipe import Recipe
from samestep.config.section import Section

PAGE = Path(__file__).resolve().parents[2] / "docs" / "recipe.md"

_INTRODUCTION = """\
# Recipe reference

<!-- Generated from samestep/config by `python -m samestep.config.reference`. Edit the keys there. -->

A recipe is a YAML file that defines an experiment. It needs only the keys that differ from the defaults
below. An unknown key is an error. `samestep recipes` lists the bundled recipes, and `samestep recipes NAME`
prints one to start from.

```yaml
run_dir: runs/notes
tokenizer: bytes
model:
  config: {n_layer: 4, n_head: 4, n_embd: 128}
data: {train: [notes/], seq_len: 128}
train: {steps: 500, batch_tokens: 2048}
```

Paths are relative to the working directory, not to the recipe's file.

## Extending a recipe

`extends: base.yaml` starts from another recipe: a path from this file's folder, or a bundled name. The base
may extend another. The run records the resolved recipe, so it does not need the base again.

| In the file that extends | Effect |
|---|---|
| A key of a section, or of `model.config` | Replaces that key and keeps the others |
| A list, such as `data.train` or `phases` | Replaces the whole list |
| One of `train.steps`, `train.epochs` and `train.tokens` | Clears the other two |
| One of `schedule.warmup_steps` and `schedule.warmup_ratio` | Clears the other |
| `model.config` with another `model.arch` or `model.pretrained` | Replaces all of `model.config` |
| `null` | Unsets a key, or resets a section. A key left blank is inherited |
| No `run_dir` | `runs/` and this file's name. The base's folder is never inherited |

## Overrides

Words of the form `key=value` after the recipe change it, from left to right. Each value is YAML.

| Override | Effect |
|---|---|
| `optim.lr=3e-4` | Sets one key. `3e-4` is a number; `no`, `007` and dates are text |
| `'data.train=[a.txt,b.txt]'` | Replaces a whole list. A list of one needs no brackets |
| `model.config.n_layer=6` | Sets one key of the architecture and keeps the others |
| `'model.config={n_layer: 6}'` | Replaces all of `model.config` |
| `'optim={lr: 1e-3, clip: 0}'` | Sets the named keys of a section and keeps the others |
| `train.epochs=2` | Sets the length, and clears the recipe's `train.steps` and `train.tokens` |
| `wandb.project=null` | Unsets a key. An empty value is refused |

In Python, `samestep.load_recipe(recipe, overrides)` takes the same words or a mapping such as
`{"optim.lr": 3e-4}`.
"""

_TYPES = {"string": "text", "boolean": "true, false", "object": "mapping"}
# Pydantic leaves a bound under its own name where a validator stands between it and the number.
_BOUNDS = {
    ">": ("exclusiveMinimum", "gt"),
    "≥": ("minimum", "ge"),
    "<": ("exclusiveMaximum", "lt"),
    "≤": ("maximum", "le"),
}


def reference() -> str:
    """The page: a table for each section, in the recipe's own order."""
    parts = [_INTRODUCTION, "## Top level\n", _table(Recipe, "")]
    described: set[type[Section]] = set()
    for key, field, section in keys_of(Recipe):
        if section and section not in described:
            described.add(section)
            is_single = key in SECTIONS or isinstance(field.default, Section)
            title = f"`{key}`" if is_single else f"Entries of `{key}`"
            parts += [f"{'##' + '#' * key.count('.')} {title}\n", f"{inspect.getdoc(section)}\n"]
            parts.append(_table(section, f"{key}." if key in SECTIONS and field.default else ""))
    return "\n".join(parts)


def _table(section: type[Section], prefix: str) -> str:
    schemas = section.model_json_schema()["properties"]
    rows = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for name, field in section.model_fields.items():
        if not isinstance(field.default, Section):
            default = (
                "required" if field.is_required() else _yaml(field.get_default(call_default_factory=True))
            )
            values = ", ".join(_values(schemas[name]))
            meaning = " ".join((field.description or "").split()).replace("|", r"\|")
            rows.append(f"| `{prefix}{name}` | {values} | {default} | {meaning} |")
    return "\n".join(rows) + "\n"


def _values(schema: dict[str, Any]) -> Iterator[str]:
    """What a JSON schema admits, in words."""
    if "anyOf" in schema:
        for alternative in schema["anyOf"]:
            yield from _values(alternative)
    elif "enum" in schema or "const" in schema:
        yield from (f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    elif "$ref" in schema:
        yield "mapping"
    elif "prefixItems" in schema:
        yield f"list of {len(schema['prefixItems'])}, each a {', '.join(_values(schema['prefixItems'][0]))}"
    elif schema["type"] == "array":
        yield "list"
    else:
        bounds = {sign: schema[name] for sign, names in _BOUNDS.items() for name in names if name in schema}
        shown = [f"{sign} {bound:g}" for sign, bound in bounds.items() if _is_tightest(sign, bounds)]
        yield f"{_TYPES.get(schema['type'], schema['type'])} {' and '.join(shown)}".strip()


def _is_tightest(sign: str, bounds: dict[str, float]) -> bool:
    return {"≥": ">", "≤": "<"}.get(sign) not in bounds


def _yaml(value: Any) -> str:
    text = yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]
    return "`" + re.sub(r"\.0e-0?", "e-", text) + "`"


if __name__ == "__main__":
    PAGE.parent.mkdir(exist_ok=True)
    PAGE.write_text(reference(), encoding="utf-8")
    print(PAGE)
