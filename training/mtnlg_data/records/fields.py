"""Checks the values of one record."""

from __future__ import annotations

import json
from typing import Any

from mtnlg.errors import suggestion
from mtnlg.utils.text_files import find_surrogate

Fields = dict[str, Any]


class BadRecord(Exception):
    """Why one record cannot be used. The file's other records may still be."""


def value_under(key: str, record: Fields, advice: str) -> Any:
    """`advice` says how to name another key."""
    if key not in record:
        names = [name[:40] for name in record][:30]
        choices = f" {suggestion(key, names)} {advice}" if record else ""
        if len(names) > 1 and "Choose from" not in choices:
            choices += f" Its keys are {', '.join(names)}."
        raise BadRecord(f"the record has no key '{key}'.{choices}")
    return record[key]


def checked_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{name} should be a string, but is {json.dumps(value, default=repr)[:40]}.")
    if (index := find_surrogate(value)) is not None:
        raise BadRecord(f"the text has half of a surrogate pair, {value[index]!a}. Remove it.")
    return value
