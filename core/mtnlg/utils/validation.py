"""Pydantic field types that configs share, and its validation errors as one line."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

_MAX_BITS = 256  # Room for any seed, while products of a few such numbers still fit a float.


def _plain_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise ValueError("Input is far too large")
    return value


NUMBER = BeforeValidator(_plain_number)
Whole = Annotated[int, Field(ge=0), NUMBER]
Count = Annotated[int, Field(ge=1), NUMBER]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), NUMBER]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


def describe(error: ValidationError, limit: int = 5) -> str:
    """The first few errors, each as `field: message`."""
    errors = []
    for item in error.errors()[:limit]:
        field, message = ".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")
        errors.append(f"{field}: {message}" if field else message)
    return "; ".join(errors)
