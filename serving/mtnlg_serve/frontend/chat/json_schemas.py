"""Turns a client's JSON schema into the one that llguidance enforces."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mtnlg.text.template_traits import Json as Json

MAX_CHARACTERS = 100_000

# Models like to indent JSON, but free white space would let a weak one pad forever.
CONTENT_LAYOUT = {"whitespace_pattern": r"[ \t\n]{1,24}"}
ARGUMENT_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalItems", "additionalProperties")
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "x-guidance"}
_OUTLINE = {*_NAMED, *_NESTED, "type", "required", "enum", "const", "$ref", "discriminator"} - {"patternProperties"}
_ANY_TEXT = ("path", "file-path", "directory-path", "binary", "password")
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_FORMAT_PATTERNS = {f"uuid{version}": _UUID.format(version) for version in range(1, 9)} | {
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
}
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_BEYOND_AUTOMATA = re.compile(r"\\[1-9kbB]")
_MAX_MERGED = 64
_MAX_READ = 20 * MAX_CHARACTERS


class TooLarge(Exception):
    """A request's schemas are over the limit."""


class Budget:
    """Bounds what is read of a request's schemas. Through references, a small one could be read endlessly often."""

    def __init__(self) -> None:
        self._left = _MAX_READ

    def spend(self, value: Any, times: int = 1) -> None:
        self._left -= len(repr(value)) * times
        if self._left < 0:
            raise TooLarge

    def follow(self, reference: Any, root: Json) -> Any:
        """What a `$ref` points to, or None."""
        if (target := _resolve(reference, root)) is not None:
            self.spend(target)
        return target


def enforceable(schema: Json, strict: bool, outline: bool, budget: Budget) -> Json:
    """A copy whose objects have only their declared keys. With `outline`, only types and structure are kept."""
    root = _copy(schema, strict, outline)
    root = root if isinstance(root, dict) else {"allOf": [root]}
    budget.spend(root)
    nodes = list(_nodes(root))
    for node in reversed(nodes):  # Inner ones first, so that copies are not copied.
        _list_key_names(node, root, budget)
    merges = {id(node): _merged(node, root, budget) for node in nodes if _is_merge(node)}
    # Closing one part of a merge would forbid the keys of the others.
    parts = {id(part) for merged in merges.values() for part in merged[1:]}
    for node in nodes:
        if id(node) not in parts:
            _close(node, merges.get(id(node), [node]))
    return root


def json_rule(schema: Json, layout: Json, strict: bool) -> str:
    options = layout | {"lenient": not strict, "coerce_one_of": not strict}
    return f"%json {json.dumps(schema | {'x-guidance': options}, allow_nan=False)}"


def _resolve(reference: Any, root: Json) -> Any:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and int(step) < len(node) else None
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def standalone(part: Json, root: Json) -> Json:
    """A part of `root`, with the definitions that it refers to."""
    numbers: dict[str, int] = {}
    targets: list[Any] = []

    def moved(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(moved, value)) if isinstance(value, list) else value
        copy = {key: moved(item) for key, item in value.items() if key != "$defs"}
        if (target := _resolve(reference := value.get("$ref", ""), root)) is not None:
            if reference not in numbers:
                numbers[reference] = len(targets)
                targets.append(target)
            copy["$ref"] = f"#/$defs/{numbers[reference]}"
        return copy

    copy: Json = moved(part)
    definitions = {str(number): moved(target) for number, target in enumerate(targets)}  # `targets` grows meanwhile.
    return copy | {"$defs": definitions} if definitions else copy


def _copy(schema: Any, strict: bool, outline: bool) -> Any:
    if not isinstance(schema, dict):
        return [_copy(each, strict, outline) for each in schema] if isinstance(schema, list) else schema
    if schema.get("not") in ({}, True):  # zod's `undefined`.
        return False
    node = {key: value for key, value in schema.items() if (key in _OUTLINE if outline else key not in _ANNOTATIONS)}
    if outline and "patternProperties" in schema:
        node["additionalProperties"] = True
    for key, value in node.items():
        if key in _NAMED and isinstance(value, dict):
            node[key] = {name: _copy(each, strict, outline) for name, each in value.items()}
        elif key in _NESTED:
            node[key] = _copy(value, strict, outline)
    _restate(node)
    if not strict and isinstance(node.get("pattern"), str) and (pattern := _without_look_around(node.pop("pattern"))):
        node["pattern"] = pattern
    return node


def _restate(node: Json) -> None:
    """Says in keywords that llguidance has what pydantic and zod say in others."""
    if isinstance(form := node.get("format"), str) and (form in _ANY_TEXT or form in _FORMAT_PATTERNS):
        del node["format"]
        if form in _FORMAT_PATTERNS:
            node.setdefault("pattern", _FORMAT_PATTERNS[form])
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    tag = node["discriminator"].get("propertyName") if isinstance(node.get("discriminator"), dict) else None
    if isinstance(tag, str) and "oneOf" in node and "anyOf" not in node:  # Given its tag, a value has one branch.
        node |= {"anyOf": node.pop("oneOf"), "required": list(dict.fromkeys([*_names(node, "required"), tag]))}
    node.pop("discriminator", None)


def _without_look_around(pattern: str) -> str:
    """A pattern that allows at least as much, or none."""
    if len(pattern) > MAX_CHARACTERS:
        raise TooLarge
    kept, depth = [], 0
    for piece in _PATTERN_PIECE.findall(pattern):
        if depth or piece.startswith("(?"):
            depth += piece.startswith("(") - (piece == ")")
        elif _BEYOND_AUTOMATA.match(piece):
            return ""
        else:
            kept.append(piece)
    return "".join(kept)


def _nodes(root: Json) -> Iterator[Json]:
    pending: list[Any] = [root]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            yield node
            pending += [list(node[key].values()) for key in _NAMED if isinstance(node.get(key), dict)]
            pending += [node[key] for key in _NESTED if key in node]


def _list_key_names(node: Json, root: Json, budget: Budget) -> None:
    """A dict whose keys are any strings, or a few known ones, needs no `propertyNames`."""
    if not isinstance(names := node.get("propertyNames"), dict):
        return
    names = target if isinstance(target := budget.follow(names.get("$ref"), root), dict) else names
    if names == {"type": "string"}:
        del node["propertyNames"]
    elif 0 < len(names.get("enum") or ()) <= _MAX_MERGED and "properties" not in node:
        values = node.get("additionalProperties", True)
        budget.spend(values)
        if len(repr(values)) <= 200:  # It is copied for each key.
            budget.spend(values, times=len(names["enum"]))
            node |= {"properties": dict.fromkeys(_names(names, "enum"), values), "additionalProperties": False}
            del node["propertyNames"]


def _members(node: Json, key: str) -> list[Any]:
    return node[key] if isinstance(node.get(key), list) else []


def _names(node: Json, key: str) -> list[str]:
    given = node.get(key)
    return [name for name in given if isinstance(name, str)] if isinstance(given, list | dict) else []


def _is_merge(node: Json) -> bool:
    """Whether several schemas describe one value."""
    return sum(key in node for key in ("properties", "$ref", "anyOf", "oneOf")) + len(_members(node, "allOf")) > 1


def _merged(node: Json, root: Json, budget: Budget) -> list[Json]:
    """The node, and then the schemas that apply to the same value."""
    found, seen = [node], {id(node)}
    for part in found:
        members = (member for key in ("allOf", "anyOf", "oneOf") for member in _members(part, key)[:_MAX_MERGED])
        for member in (budget.follow(part.get("$ref"), root), *members):
            if isinstance(member, dict) and id(member) not in seen and len(found) < _MAX_MERGED:
                seen.add(id(member))
                found.append(member)
    return found


def _close(node: Json, merged: list[Json]) -> None:
    """An object that declares keys, and says nothing of others, gets no others."""
    says_more = ("additionalProperties", "patternProperties", "minProperties")
    if len(merged) == _MAX_MERGED or any(key in part for part in merged for key in says_more):
        return
    declared = [part["properties"] for part in merged if isinstance(part.get("properties"), dict)]
    if any(declared) and sum(map(len, declared[1:])) <= _MAX_MERGED and isinstance(node.get("properties", {}), dict):
        names = (name for key in ("properties", "required") for part in merged for name in _names(part, key))
        node |= {"properties": dict.fromkeys(names, True) | node.get("properties", {}), "additionalProperties": False}
