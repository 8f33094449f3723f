"""Fields of other servers' requests, which are accepted only at the value that describes this server."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from mtnlg_serve.errors import bad_field


def _only(*values: Any) -> BeforeValidator:
    """Unlike `Literal`, it tells false from 0, takes lists and objects, and says what to do."""

    def check(given: Any) -> Any:
        if not any(given == value and isinstance(given, bool) == isinstance(value, bool) for value in values):
            raise ValueError(f"this server supports only {' or '.join(map(json.dumps, values))}. Leave it out")
        return given

    return BeforeValidator(check)


def _listed(*values: Any) -> WithJsonSchema:
    return WithJsonSchema({"enum": [*values, None]})


On = Annotated[bool | None, _only(True), _listed(True)]
Off = Annotated[bool | None, _only(False), _listed(False)]
Zero = Annotated[float | None, _only(0), _listed(0)]
One = Annotated[float | None, _only(1), _listed(1)]
Empty = Annotated[Any, _only([], {}), _listed([], {})]
PlainText = Annotated[Any, _only({"type": "text"}), _listed({"type": "text"})]
Ignored = Annotated[str | None, Field(description="It has no effect.")]


def refuse_fields(
    body: Mapping[str, Any], advice: Mapping[str, str], unused: tuple[Any, ...] = (None, [])
) -> dict[str, Any]:
    """The body without the fields in `advice`, which may only have one of the `unused` values."""
    for field, fix in advice.items():
        if body.get(field) not in unused:
            raise bad_field(field, fix)
    return {field: value for field, value in body.items() if field not in advice}
