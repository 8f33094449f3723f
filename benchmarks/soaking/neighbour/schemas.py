"""Walks a request's JSON schema, and makes ordinary values for it. A protobuf message is given such a schema too."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from soaking.mix import Json
from soaking.server import NAME

SERIAL = "000000"  # In the items of a `Repeat`, this becomes each one's number, since some lists refuse duplicates.
REPLY_LIMIT = re.compile(r"max_(\w+_)?tokens")
SHORT_REPLY = 16

_SENTENCE = f"The [MASK] is {SERIAL}."
_WORDS = {"role": "user", "model": NAME, "model_name": NAME, "name": f"f{SERIAL}"}
_WORDS |= dict.fromkeys(("arguments", "parameters", "json_schema"), "{}")
_ANYTHING = [{"type": "string"}, {"type": "array"}, {"type": "object"}]
_BOUNDS = ("minimum", "maximum", "maxItems", "maxLength")
_PROTO_TYPES = {
    FieldDescriptor.CPPTYPE_STRING: "string",
    FieldDescriptor.CPPTYPE_BOOL: "boolean",
    FieldDescriptor.CPPTYPE_DOUBLE: "number",
    FieldDescriptor.CPPTYPE_FLOAT: "number",
}


@dataclass(frozen=True)
class Repeat:
    """A list that is never built: its item is encoded once. With no `count`, it has as many as fit in a body."""

    item: Any
    count: int | None


class Field(NamedTuple):
    path: str
    schema: Json  # Of one type: a field that may have several is a `Field` for each.
    put: Callable[[Any], Json]  # Gives the whole request, with this value in the field.


def inlined(schema: Any, document: Json, within: tuple[str, ...] = ()) -> Any:
    """Without references. Where a schema contains itself, it takes anything."""
    if isinstance(schema, list):
        return [inlined(each, document, within) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(reference := schema.get("$ref"), str):
        target = document["components"]["schemas"][reference.rpartition("/")[2]]
        return {} if reference in within else inlined(target, document, (*within, reference))
    return {key: inlined(value, document, within) for key, value in schema.items()}


def alternatives(schema: Json) -> list[Json]:
    """A schema for each type that a value may have, but null."""
    if "properties" not in schema and (options := schema.get("anyOf") or schema.get("oneOf")):
        return [each for option in options for each in alternatives(option)]
    if "type" not in schema:
        return [schema | {"type": "enum"}] if {"enum", "const"} & set(schema) else _ANYTHING
    types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    return [schema | {"type": each} for each in types if each != "null"]


def items_of(schema: Json) -> Json:
    return schema.get("items") or {"type": "string"}


def sample(schema: Json, name: str = "") -> Any:
    """A small value that the server should take."""
    schema = next(iter(alternatives(schema)), {"type": "null", "const": None})
    if "const" in schema or "enum" in schema:
        options = schema.get("enum") or [schema["const"]]
        return _WORDS[name] if name in _WORDS and _WORDS[name] in options else options[0]
    match schema["type"]:
        case "object":
            properties, forms = schema.get("properties", {}), schema.get("anyOf", [{}])
            needed = [*schema.get("required", ()), *forms[0].get("required", ())]
            needed += [key for key, each in properties.items() if "const" in each]  # A union's tag.
            return {key: sample(properties[key], key) for key in needed}
        case "array":
            return Repeat(
                sample(items_of(schema), name), min(max(2, schema.get("minItems", 0)), schema.get("maxItems", 2))
            )
        case "string":
            return _WORDS.get(name, _SENTENCE if re.search(schema.get("pattern", ""), _SENTENCE) else _WORDS["name"])
        case "boolean":
            return False
    return (
        SHORT_REPLY if REPLY_LIMIT.fullmatch(name) else min(max(schema.get("minimum", 1), 1), schema.get("maximum", 1))
    )


def fields(
    schema: Json, value: Any, path: str = "", put: Callable[[Any], Json] = lambda whole: whole
) -> Iterator[Field]:
    """Every field at any depth. Around each, the request stays as in `value`, with samples where that has nothing."""
    name = path.rpartition(".")[2].rstrip("[]")
    for option in alternatives(schema):
        if path:
            yield Field(path, option, put)
        if option["type"] == "array" and option.get("maxItems") != 0:
            item = value.item if isinstance(value, Repeat) else value[-1] if isinstance(value, list) else None
            yield from fields(items_of(option), item, f"{path}[]", lambda each: put(Repeat(each, 1)))
        elif option["type"] == "object":
            known = option.get("properties", {})
            rest = value if isinstance(value, dict) and len(alternatives(schema)) == 1 else sample(option, name)
            for key, inner in known.items():
                put_inner = lambda each, key=key, rest=rest: put(rest | {key: each})  # noqa: E731
                yield from fields(inner, rest.get(key), f"{path}.{key}".lstrip("."), put_inner)


def bounds_by_name(schemas: list[Json]) -> dict[tuple[str, str], Json]:
    """The limits that OpenAPI gives, by a field's name and type. Protobuf and Triton's metadata state none."""
    found: dict[tuple[str, str], Json] = {}
    for field in (field for schema in schemas for field in fields(schema, None)):
        if bounds := {key: field.schema[key] for key in _BOUNDS if key in field.schema}:
            found.setdefault((field.path.rpartition(".")[2], field.schema["type"]), bounds)
    return found


def message_schema(message: Descriptor, bounds: dict[tuple[str, str], Json], within: tuple[str, ...] = ()) -> Json:
    def field_schema(field: FieldDescriptor) -> Json:
        if is_scalar_map(field):
            return {"type": "object", "additionalProperties": field_schema(field.message_type.fields_by_name["value"])}
        if field.message_type:
            one = message_schema(field.message_type, bounds, (*within, message.full_name))
        else:
            kind = _PROTO_TYPES.get(field.cpp_type, "integer")
            one = {"type": kind, **bounds.get((field.name + "[]" * field.is_repeated, kind), {})}
        return {"type": "array", "items": one, **bounds.get((field.name, "array"), {})} if field.is_repeated else one

    properties = {} if message.full_name in within else {field.name: field_schema(field) for field in message.fields}
    # Protobuf has no required fields. An inner message's first two are its main ones, such as a role and a content.
    return {"type": "object", "properties": properties, "required": list(properties)[:2] if within else []}


def is_scalar_map(field: FieldDescriptor) -> bool:
    """A map of messages is treated as what it is on the wire, a list of entries."""
    entry = field.message_type
    return bool(entry and entry.GetOptions().map_entry and not entry.fields_by_name["value"].message_type)
