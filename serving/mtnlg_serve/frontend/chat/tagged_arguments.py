"""Arguments in tags, as Qwen writes them. A string has no quotes, so the schema says what a value's text means."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mtnlg.text.reply_forms import ArgumentTags
from mtnlg_serve.frontend.chat.json_schemas import ARGUMENT_LAYOUT, Json, json_rule, resolve, standalone
from mtnlg_serve.frontend.chat.lark import ANY_TEXT, literal, regex, without
from mtnlg_serve.frontend.detokenizer import possible_start

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Some templates write these.
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_NOT_STRINGS = {"boolean", "integer", "number", "array", "object", "null"}
_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|\d\d([02468][48]|[13579][26]|[2468]0)-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
_INNER_ANCHOR = re.compile(r"(?<![\[\\])[$^]")
_MAX_BRANCHES = 64


@dataclass
class Parameter:
    """The ways to write a value."""

    strings: list[str] = field(default_factory=list)  # Terminals of bare strings.
    others: list[Json] = field(default_factory=list)  # Schemas of what is written as JSON.
    types: set[str] = field(default_factory=set)  # Of those.
    words: set[str] = field(default_factory=set)  # Python's, which are allowed too.

    def to_json(self, text: str) -> str:
        spelt = _PYTHON_WORDS.get(text, text)
        if not self.strings:
            return spelt
        try:
            value = json.loads(spelt)
            kind, written = _TYPES.get(type(value), "null"), json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            kind = written = ""
        is_allowed = kind in self.types or (kind == "integer" and "number" in self.types)
        return written if is_allowed else json.dumps(text, ensure_ascii=False)


class Signature:
    """A function's parameters, from a schema that is `enforceable`."""

    def __init__(self, root: Json) -> None:
        self._root, self._branches_left = root, 0
        schema = target if isinstance(target := resolve(root.get("$ref"), root), dict) else root
        self.is_exact = not schema.keys() & {
            "anyOf",
            "oneOf",
            "allOf",
            "patternProperties",
            "minProperties",
            "maxProperties",
            "not",
            "if",
        }
        required, properties = schema.get("required", []), schema.get("properties", {})
        if not (isinstance(required, list) and isinstance(properties, dict)):
            raise ValueError("required must be a list, and properties an object")
        self._required = set(required)
        properties = properties | {key: True for key in required if key not in properties}
        self._declared = {key: self._parameter(each) for key, each in properties.items() if each is not False}
        extra = schema.get("additionalProperties", True) or "patternProperties" in schema
        self._extra = self._parameter(extra) if extra or schema.get("additionalProperties") == {} else None

    def __getitem__(self, key: str) -> Parameter:
        return self._declared.get(key) or self._extra or Parameter([ANY_TEXT])

    def rules(self, name: str, tags: ArgumentTags, strict: bool) -> Iterator[str]:
        """The rule `name`, and those that it needs."""
        sequence = []
        for number, (key, parameter) in enumerate(self._declared.items()):
            opening = literal(tags.before_key + key + tags.after_key)
            sequence.append(f"({opening} {name}_{number} {literal(tags.gap)}){'' if key in self._required else '?'}")
            yield from self._value_rules(f"{name}_{number}", parameter, tags, strict)
        if self._extra:
            key = " & ".join([r"/[^<>\n]{1,128}/", *(f"~{literal(key)}" for key in self._declared)])
            yield f"{name.upper()}_KEY: {literal(tags.before_key)} ({key}) {literal(tags.after_key)}"
            yield from self._value_rules(f"{name}_extra", self._extra, tags, strict)
            sequence.append(f"({name.upper()}_KEY {name}_extra {literal(tags.gap)})*")
        yield f"{name}: {' '.join(sequence) or literal('')}"

    def _value_rules(self, name: str, parameter: Parameter, tags: ArgumentTags, strict: bool) -> Iterator[str]:
        closing = literal(tags.closing)
        if ANY_TEXT in parameter.strings:
            yield f"{name}[lazy]: {ANY_TEXT} {closing}"
            return
        ways = [f"{literal(word)} {closing}" for word in sorted(parameter.words)]
        if parameter.strings:
            yield f"{name}_bare[lazy]: (({' | '.join(parameter.strings)}) & {without(tags.closing)}) {closing}"
            ways.append(f"{name}_bare")
        if parameter.others:
            schema = standalone({"anyOf": parameter.others}, self._root)
            ways.append(f"{json_rule(schema, ARGUMENT_LAYOUT, strict)} {closing}")
        yield f"{name}: {' | '.join(ways)}"

    def _parameter(self, schema: Any) -> Parameter:
        self._branches_left = _MAX_BRANCHES
        return self._read({} if schema is True else schema)

    def _read(self, schema: Any) -> Parameter:
        self._branches_left -= 1
        if not isinstance(schema, dict) or self._branches_left < 0:
            return Parameter(others=[schema], types={"string", *_NOT_STRINGS} if schema else set())
        if (branches := self._branches(schema)) is None:
            return _single(schema)
        whole = Parameter()
        for part in map(self._read, branches):
            whole.strings += part.strings
            whole.others += part.others
            whole.types |= part.types
            whole.words |= part.words
        if not whole.strings:
            whole.others = [schema]
        return whole

    def _branches(self, schema: Json) -> list[Any] | None:
        for key in ("$ref", "anyOf", "oneOf", "allOf", "type"):
            given = [resolve(schema[key], self._root)] if key == "$ref" and key in schema else schema.get(key)
            if isinstance(given, list) and 0 < len(given) <= (1 if key == "allOf" else _MAX_BRANCHES):
                rest = {name: value for name, value in schema.items() if name != key}
                members = [{"type": each} if key == "type" else {} if each is True else each for each in given]
                return [rest | member if isinstance(member, dict) else member for member in members]
        return None


def _single(schema: Json) -> Parameter:
    kind = schema.get("type")
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        strings = [literal(value) for value in values if isinstance(value, str) and kind in (None, "string")]
        if rest := [value for value in values if not isinstance(value, str) and kind != "string"]:
            types = {_TYPES.get(type(value), "null") for value in rest}
            words = {str(value) for value in rest if value is None or isinstance(value, bool)}
            return Parameter(strings, [{"enum": rest}], types, words)
        return Parameter(strings) if strings else Parameter(others=[schema])
    if not schema:
        return Parameter([ANY_TEXT], types=set(_NOT_STRINGS))
    if kind == "string" and (terminal := _bare_string(schema)):
        return Parameter([terminal])
    words = {"boolean": {"True", "False"}, "null": {"None"}}.get(str(kind), set())
    return Parameter(others=[schema], types={str(kind)} if kind else {"string", *_NOT_STRINGS}, words=words)


def _bare_string(schema: Json) -> str | None:
    """None for a string that only JSON's grammar can check, and that therefore keeps its quotes."""
    if schema.keys() - {"type", "minLength", "maxLength", "pattern", "format"}:
        return None
    terminals = []
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        terminals.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            return None
        terminals.append(regex(_FORMATS[schema["format"]]))
    if pattern := str(schema.get("pattern", "")):
        inner = pattern.removeprefix("^") if pattern.endswith(r"\$") else pattern.removeprefix("^").removesuffix("$")
        if _INNER_ANCHOR.search(inner):
            return None
        is_whole = len(inner) < len(pattern) and (len(pattern) - len(inner) == 2 or "|" in inner)
        before = "" if is_whole or pattern.startswith("^") else "(?s:.*)"
        after = "" if is_whole or not pattern.endswith(inner) else "(?s:.*)"
        terminals.append(regex(f"{before}({inner}){after}", "dw"))
    return f"({' & '.join(terminals)})" if terminals else ANY_TEXT


class TaggedArguments:
    """Turns one call's arguments into JSON as they come."""

    def __init__(self, tags: ArgumentTags, signature: Signature, closing: str) -> None:
        self._tags, self._signature = tags, signature
        self._next = re.compile(
            f"{re.escape(tags.before_key)}(.*?){re.escape(tags.after_key)}|{re.escape(closing.split()[0])}", re.DOTALL
        )
        self._held, self._lead = "", "{"
        self._current: Parameter | None = None

    def read(self, text: str) -> tuple[str, str | None]:
        """More JSON, and the text after the arguments once they have ended."""
        text, written = self._held + text, ""
        while True:
            if self._current is None:
                if not (found := self._next.match(text := text.lstrip())):
                    break
                text = text[found.end() :]
                if found[1] is None:
                    return written + ("{}" if self._lead == "{" else "}"), text
                self._current = self._signature[found[1]]
                written += f"{self._lead}{json.dumps(found[1], ensure_ascii=False)}: " + '"' * self._is_string
                self._lead = ", "
            value, ended, rest = text.partition(self._tags.closing)
            if self._is_string:
                safe = len(value) if ended else possible_start(text, self._tags.closing)
                written += json.dumps(text[:safe], ensure_ascii=False)[1 : None if ended else -1]
                text = text[safe:]
            elif ended:
                written += self._current.to_json(value)
            if not ended:
                break
            text, self._current = rest, None
        self._held = text
        return written, None

    @property
    def _is_string(self) -> bool:
        return bool(self._current and self._current.strings and not self._current.types)
