"""What every section of a recipe shares."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """A frozen group of keys. The string under a key is its one piece of documentation."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _listed(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


Number = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(le=1)]
Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)]
Count = Annotated[Whole, Field(gt=0)]

# Lets a list of one be written without its brackets.
OneOrMore = BeforeValidator(_listed)
