"""Checks the values of one record."""

from __future__ import annotations

import ast
import json
import re
import unicodedata
import warnings
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from mtnlg.errors import suggestion
from mtnlg.utils.text_files import find_surrogate

Fields = dict[str, Any]

# In NumPy's way of printing: an item's end and the space before the next item, or what surrounds an array's list.
_NUMPY_PART = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[]}])(\s+(?=['"[{]))?|array\(|(?:,\s*dtype=[^()]*)?\)"""
)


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


class Lookup:
    """A record's values, by keys in any case, and which of them were never taken. A null counts as absent."""

    def __init__(self, fields: Fields) -> None:
        self._fields, self._taken = fields, set[str]()
        self._spellings = {_folded(key): key for key in reversed(fields)}

    def has(self, key: str) -> bool:
        """Whether the key is there, if only with a null."""
        return self._spelling(key) in self._fields

    def peek(self, key: str) -> Any:
        return self._fields.get(self._spelling(key))

    def take(self, key: str) -> Any:
        self._taken.add(self._spelling(key))
        return self.peek(key)

    def first(self, *keys: str) -> Any:
        """Takes the first of `keys` that holds something."""
        return next((self.take(key) for key in keys if not is_empty(self.peek(key))), None)

    def require(self, key: str, advice: str) -> Any:
        value_under(self._spelling(key), self._fields, advice)
        return self.take(key)

    def is_taken(self, key: str) -> bool:
        return self._spelling(key) in self._taken

    def unread(self) -> list[str]:
        return [key for key, value in self._fields.items() if key not in self._taken and not is_empty(value)]

    def _spelling(self, key: str) -> str:
        return key if key in self._fields else self._spellings.get(_folded(key), key)


def is_empty(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return not value.strip() if isinstance(value, str) else value in (None, [], {}) or value != value


def decoded(value: Any) -> Any:
    """The list or object that a table's cell spells, in JSON or as Python or NumPy prints it. Else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (partial(json.loads, strict=False), _numpy_literal, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return parse(value.strip())
    return value


def _numpy_literal(text: str) -> Any:
    return ast.literal_eval(_NUMPY_PART.sub(lambda part: (part[1] or "") + "," * bool(part[2]), text))


@lru_cache(maxsize=1024)
def _folded(key: object) -> str:
    return unicodedata.normalize("NFKC", str(key)).strip().casefold().replace(" ", "_")
