"""Schemas as pydantic and zod write them: what can be enforced is, and only `strict` refuses the rest."""

import datetime
import decimal
import enum
import json
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from mtnlg_serve.errors import BadRequest
from support.chat_models import CHATML, FORM_TEMPLATES, TOOLS, ScriptedChat, byte_tokenizer

pytestmark = pytest.mark.slow


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Side(enum.Enum):
    LEFT = "left"


class Arguments(pydantic.BaseModel, extra="ignore"):
    tags: set[bool]
    path: Path
    key: pydantic.UUID4
    data: bytes
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    pair: tuple[bool, Side]
    by_side: dict[Side, bool]
    day: datetime.date
    price: decimal.Decimal = pydantic.Field(ge=0, le=9)
    title: str = pydantic.Field(max_length=3)


STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def obj(**properties):
    return {"type": "object", "properties": properties}


def chat(schema, template=CHATML, **function):
    tools = [*TOOLS, {"type": "function", "function": {"name": "f", "parameters": schema, **function}}]
    choice = {"type": "function", "function": {"name": "f"}}
    return ScriptedChat(byte_tokenizer(template), tools=tools, tool_choice=choice)


@pytest.mark.parametrize("form", ["hermes", "qwen-xml"])
def test_pydantic_accepts_every_call_to_its_tool(form):
    schema = Arguments.model_json_schema()
    for key in ("path", "data") if form == "qwen-xml" else ():  # A random model would never close a bare string.
        schema["properties"][key]["maxLength"] = 5
    schema["properties"]["price"]["anyOf"].pop()  # As text, a Decimal's range is not in the schema.
    for message in chat(schema, FORM_TEMPLATES[form]).samples(8):
        Arguments.model_validate_json(message.calls[0][1])
        assert json.loads(message.calls[0][1]).keys() == Arguments.model_fields.keys()


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
CASES = {
    "nested": (obj(a=INTEGER), [{"a": 1}, {}], [{"b": 1}, {"a": 1, "b": 1}]),
    "in a list": ({"type": "array", "items": obj(a=INTEGER)}, [[{"a": 1}]], [[{"b": 1}]]),
    "free-form": ({"type": "object"}, [{"b": {"c": 1}}], [1]),
    "no properties": (obj(), [{"b": 1}], [1]),
    "open": (obj(a=INTEGER) | {"additionalProperties": True}, [{"a": 1, "b": 1}], [{"a": "x"}]),
    "required": (obj(a=INTEGER) | {"required": ["b"]}, [{"b": 1}], [{"b": 1, "c": 1}]),
    "merged": ({"allOf": [obj(a=INTEGER), obj(b=STRING)]}, [{"a": 1, "b": "x"}], [{"c": 1}, {"b": 1}]),
    "branches": (obj(a=INTEGER) | {"anyOf": [obj(b=STRING), obj(c=STRING)]}, [{"a": 1, "c": "x"}], [{"d": 1}]),
    "keywords as keys": (obj(title=INTEGER, pattern=INTEGER), [{"title": 1, "pattern": 2}], [{"title": "x"}]),
    "record": ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, [{"b": 1}], [{"b": "x"}]),
    "optional": ({"anyOf": [{"not": {}}, INTEGER]}, [1], ["x"]),
    "safe integer": (INTEGER | {"minimum": -(2**53) + 1, "maximum": 2**53 - 1}, [1], [2**53]),
    "tuple": ({"type": "array", "items": [INTEGER, STRING], "maxItems": 2}, [[1, "x"]], [["x"]]),
    "path": (STRING | {"format": "path"}, ["a/b"], [1]),
}
LOOSE_CASES = {
    "email": (STRING | {"format": "email", "pattern": EMAIL}, ["a@b.cd"], ["a"]),
    "look-ahead": (STRING | {"pattern": r"^(?!(0|[)]))\d+$"}, ["12"], ["x"]),
    "reference back": (STRING | {"pattern": r"^(a)\1$", "maxLength": 2}, ["aa"], ["aaa"]),
    "javascript": (STRING | {"pattern": "^[^]{,}$"}, ["a"], [1]),
    "format": (STRING | {"format": "cuid2", "minLength": 2}, ["ab"], ["a"]),
    "set": ({"type": "array", "items": INTEGER, "uniqueItems": True}, [[1, 2]], [["x"]]),
    "overlap": ({"oneOf": [obj(a=INTEGER), obj(b=INTEGER)]}, [{"a": 1}], [{"c": 1}]),
    "condition": (INTEGER | {"if": {"minimum": 1}, "then": {"maximum": 9}}, [1], ["x"]),
}


@pytest.mark.parametrize("name", CASES | LOOSE_CASES)
def test_what_can_be_enforced_is(name):
    part, good, bad = (CASES | LOOSE_CASES)[name]
    schema = obj(v=part) | {"$schema": "http://json-schema.org/draft-07/schema#"}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": name in CASES}}
    reply = ScriptedChat(byte_tokenizer(CHATML), response_format=response_format)
    for scripted, frame in ((chat(schema), '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'), (reply, "%s")):
        assert [value for value in good if not scripted.allows(frame % json.dumps({"v": value}))] == []
        assert [value for value in bad if scripted.allows(frame % json.dumps({"v": value}))] == []
        assert not scripted.allows(frame % '{"invented": 1}')
    if name in LOOSE_CASES:
        with pytest.raises(BadRequest, match=r"tools: the schema of 'f' cannot be enforced .*leave out strict"):
            chat(schema, strict=True)


def test_a_tool_that_does_not_compile_leaves_the_others_exact_and_a_broken_one_is_named():
    def request(schema):
        tools = [*TOOLS, {"type": "function", "function": {"name": "f", "parameters": obj(v=schema)}}]
        return ScriptedChat(byte_tokenizer(CHATML), tools=tools, tool_choice="required")

    calls = [call for message in request(STRING | {"pattern": "[^]{,}"}).samples(12) for call in message.calls]
    assert {name for name, _ in calls} >= {"plot", "f"}
    for arguments in (arguments for name, arguments in calls if name == "plot"):
        jsonschema.validate(json.loads(arguments), TOOLS[0]["function"]["parameters"])
    for broken in ({"$ref": "#/no"}, {"type": "point"}, {"minimum": float("nan")}):
        with pytest.raises(BadRequest, match="tools: the schema of 'f'"):
            request(broken)


def test_descriptions_do_not_count_towards_the_size_of_a_schema():
    assert ScriptedChat(byte_tokenizer(CHATML), guided_json=INTEGER | {"description": "." * 200_000}).allows("1")
    with pytest.raises(BadRequest, match="100,000 characters"):
        ScriptedChat(byte_tokenizer(CHATML), guided_json={"enum": list(range(30_000))})
