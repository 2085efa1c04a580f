"""What the JSON bodies of every dialect are built from."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from loramux.gateway import limits
from loramux.sampling import MAX_STOP_STRINGS

_Item = TypeVar("_Item")

Items = Annotated[list[_Item], Field(fail_fast=True)]
"""A list that is refused at its first bad item, where pydantic would list a million faults."""
Reference = Annotated[str, Field(max_length=limits.MAX_REFERENCE_LENGTH)]
StopStrings = Annotated[Items[str], Field(max_length=MAX_STOP_STRINGS)]


class Body(BaseModel):
    """A JSON object in which null means the same as absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        check_count(values, limits.MAX_FIELDS)
        return {name: value for name, value in values.items() if value is not None}


def check_count(values: object, limit: int) -> None:
    """pydantic counts a mapping's entries only after it has validated them all."""
    if isinstance(values, dict) and len(values) > limit:
        raise ValueError(f"An object has {len(values)} entries, and the limit is {limit}")
