"""Reading schemas and replies costs no more than their size."""

import json
import tracemalloc

import pytest

from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.chat.message_parser import MessageParser
from mtnlg_serve.frontend.output_processor import OutputChunk
from support.chat_models import FORM_TEMPLATES, MODEL_OPENS, POINT, ScriptedChat, byte_tokenizer

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
XML, LONG = FORM_TEMPLATES["qwen-xml"], 200_000
CALL = "<tool_call>\n<function=f>\n"
BIG = {"$ref": "#/$defs/Big"}
NAMES = [f"name{number}" for number in range(2000)]


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("template", "begun", "filler"),
    [
        (MODEL_OPENS, "", " "),
        (MODEL_OPENS, "<think>a", "\n"),
        (MODEL_OPENS, "a", "\n"),
        (MODEL_OPENS, '<tool_call>\n{"name": "f", "arguments": {"a": "', "b"),
        (XML, f"{CALL}<parameter=", "a"),
        (XML, f"{CALL}<parameter=a>\n[", "1,"),
    ],
    ids=["start", "reasoning", "text", "arguments", "key", "value"],
)
def test_a_token_costs_no_more_after_a_long_reply(template, begun, filler):
    parser = MessageParser(ScriptedChat(byte_tokenizer(template), tools=TOOLS).syntax)

    def add(text):
        parser.parse(OutputChunk(0, None, text, [0], [0], [], [], None))

    add(begun + filler * LONG)
    assert peak_bytes(lambda: add(filler)) < LONG / 10


def test_a_long_reply_that_comes_whole_has_each_call_in_one_part():
    values = [{"a": "é" * 9000, "b": [1] * 3000}, *({"c": number} for number in range(300))]
    text = "\n".join(
        CALL
        + "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in each.items())
        + "</function>\n</tool_call>"
        for each in values
    )
    parser = MessageParser(ScriptedChat(byte_tokenizer(XML), tools=TOOLS).syntax)
    delta = parser.parse(OutputChunk(0, None, text, [], [], [], [], "stop"))
    assert [json.loads(part.arguments) for part in delta.tool_calls] == values


@pytest.mark.parametrize(
    ("template", "big", "each"),
    [
        (XML, {"enum": NAMES}, {"anyOf": [{"type": "string"}, BIG]}),
        (MODEL_OPENS, {"required": NAMES}, BIG | {"properties": {"a": True}}),
        (MODEL_OPENS, {"enum": [name * 100 for name in NAMES[:64]]}, {"type": "object", "propertyNames": BIG}),
    ],
    ids=["branch", "merge", "key names"],
)
def test_references_cannot_multiply_the_work_on_a_schema(template, big, each):
    schema = {"$defs": {"Big": big}, "properties": {name: json.loads(json.dumps(each)) for name in NAMES[:500]}}
    tools, tokenizer = [{"type": "function", "function": {"name": "f", "parameters": schema}}], byte_tokenizer(template)
    ScriptedChat(tokenizer)

    def ask():
        with pytest.raises(BadRequest, match="100,000 characters"):
            ScriptedChat(tokenizer, tools=tools, truncate_prompt_tokens=1)

    assert peak_bytes(ask) < 20_000_000


@pytest.mark.parametrize("form", ["hermes", "qwen-xml"])
def test_the_most_tools_that_a_request_may_have_fit(form):
    tools = [{"type": "function", "function": {"name": name, "parameters": POINT}} for name in NAMES[:128]]
    chat = ScriptedChat(byte_tokenizer(FORM_TEMPLATES[form]), tools=tools, tool_choice="required")
    (message,) = chat.samples(1)
    assert json.loads(message.calls[0][1]).keys() >= set(POINT["required"])
