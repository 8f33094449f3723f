"""Arguments in tags, as Qwen writes them. A string has no quotes, so the schema says what a value's text means."""

from __future__ import annotations

import json
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from mtnlg.text.reply_forms import ArgumentTags
from mtnlg_serve.frontend.chat.json_schemas import ARGUMENT_LAYOUT, Budget, Json, json_rule, standalone
from mtnlg_serve.frontend.chat.lark import ANY_TEXT, literal, regex, unanchored, without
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
_BEYOND_PROPERTIES = {"anyOf", "oneOf", "allOf", "patternProperties", "minProperties", "maxProperties", "not", "if"}


@dataclass
class Parameter:
    """The ways to write a value."""

    strings: list[str] = field(default_factory=list)  # Terminals of bare strings.
    others: list[Json] = field(default_factory=list)  # Schemas of what is written as JSON.
    types: set[str] = field(default_factory=set)  # Of those.
    words: set[str] = field(default_factory=set)  # Python's, which are allowed too.

    @property
    def is_string(self) -> bool:
        return bool(self.strings and not self.types)

    def to_json(self, text: str) -> str:
        spelt = _PYTHON_WORDS.get(text, text)
        if not self.strings:
            return spelt
        try:
            value = json.loads(spelt)
            json.dumps(value, allow_nan=False)
            kind = _TYPES.get(type(value), "null")
        except (ValueError, RecursionError):
            kind = ""
        is_allowed = kind in self.types or (kind == "integer" and "number" in self.types)
        return spelt if is_allowed else json.dumps(text, ensure_ascii=False)


class Signature:
    """A function's parameters, from a schema that is `enforceable`."""

    def __init__(self, root: Json, budget: Budget) -> None:
        self._root, self._budget, self._branches_left = root, budget, 0
        schema = target if isinstance(target := budget.follow(root.get("$ref"), root), dict) else root
        self.is_exact = not schema.keys() & _BEYOND_PROPERTIES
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

    def rules(self, name: str, tags: ArgumentTags, strict: bool, shared: dict[str, str]) -> Iterator[str]:
        """The rule `name`, and those that it needs. `shared` names the grammar's rules for values, as most recur."""
        sequence = []

        def value(parameter: Parameter) -> Generator[str, None, str]:
            self._budget.spend(text := "\n".join(self._value_rules("value", parameter, tags, strict)))
            if text not in shared:
                shared[text] = f"value{len(shared)}"
                yield from self._value_rules(shared[text], parameter, tags, strict)
            return shared[text]

        for key, parameter in self._declared.items():
            if tags.after_key in key:
                raise ValueError(f"this model's form of calls cannot have the key {key[:100]!r}")
            opening, rule = literal(tags.before_key + key + tags.after_key), (yield from value(parameter))
            sequence.append(f"({opening} {rule} {literal(tags.gap)}){'' if key in self._required else '?'}")
        if self._extra:
            key = " & ".join([r"/[^<>\n]{1,128}/", *(f"~{literal(key)}" for key in self._declared)])
            yield f"{name.upper()}_KEY: {literal(tags.before_key)} ({key}) {literal(tags.after_key)}"
            rule = yield from value(self._extra)
            sequence.append(f"({name.upper()}_KEY {rule} {literal(tags.gap)})*")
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
            given = schema.get(key)
            if key == "$ref" and key in schema:
                given = [self._budget.follow(given, self._root)]
            if isinstance(given, list) and 0 < len(given) <= (1 if key == "allOf" else _MAX_BRANCHES):
                rest = {name: value for name, value in schema.items() if name != key}
                self._budget.spend(rest, times=len(given))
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
        inner = unanchored(pattern)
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
        self._tags, self._signature, self._end = tags, signature, closing.split()[0]
        self._held, self._lead = "", "{"
        self._place: Literal["between", "key", "value"] = "between"
        self._pieces: list[str] = []  # Of a key, or of a value whose type shows only at its end.
        self._parameter = Parameter()

    def read(self, text: str) -> tuple[str, str | None]:
        """More JSON, and the text after the arguments once they have ended."""
        tags, text, written = self._tags, self._held + text, ""
        while True:
            if self._place == "between":
                if (text := text.lstrip()).startswith(self._end):
                    return written + ("{}" if self._lead == "{" else "}"), text.removeprefix(self._end)
                if not text.startswith(tags.before_key):
                    self._held = text
                    return written, None
                self._place, text = "key", text.removeprefix(tags.before_key)
            ending = tags.after_key if self._place == "key" else tags.closing
            piece, ended, rest = text.partition(ending)
            if not ended:
                safe = possible_start(text, ending)
                self._held = text[safe:]
                return written + self._add(text[:safe]), None
            written, text = written + self._add(piece) + self._finish(), rest

    def _add(self, piece: str) -> str:
        if self._place == "value" and self._parameter.is_string:
            return json.dumps(piece, ensure_ascii=False)[1:-1]
        self._pieces.append(piece)
        return ""

    def _finish(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        if self._place == "value":
            self._place = "between"
            return '"' if self._parameter.is_string else self._parameter.to_json(text)
        lead, self._lead = self._lead, ", "
        self._place, self._parameter = "value", self._signature[text]
        return f"{lead}{json.dumps(text, ensure_ascii=False)}: " + '"' * self._parameter.is_string
