import re

from samestep import Recipe, load_recipe
from samestep.config.keys import keys_of
from samestep.config.reference import PAGE, reference
from samestep.config.section import Section


def test_the_page_is_current():
    current = PAGE.read_text(encoding="utf-8") == reference()
    assert current, "docs/recipe.md is stale: run `python -m samestep.config.reference`"


def test_every_key_is_documented():
    keys = [(key, field) for key, field, _ in keys_of(Recipe) if not isinstance(field.default, Section)]
    assert [key for key, field in keys if not field.description] == []


def test_the_printed_defaults_are_the_defaults():
    rows = re.findall(r"^\| `(\w+\.[\w.]+)` \|[^|]+\| `([^|]+)` \|", reference(), re.MULTILINE)

    assert len(rows) > 50
    assert load_recipe({}, [f"{key}={default}" for key, default in rows]) == load_recipe({})


def test_the_examples_load(tmp_path):
    example = tmp_path / "example.yaml"
    example.write_text(re.search(r"```yaml\n(.*?)```", reference(), re.DOTALL)[1])
    overrides = re.findall(r"^\| `'?([\w.]+=.*?)'?` \|", reference(), re.MULTILINE)

    assert overrides
    assert load_recipe(example, overrides).train.epochs == 2
