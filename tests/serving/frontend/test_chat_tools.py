"""Tool calls in each model's own form: what the grammar lets through, and how such text is read."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtnlg.text.chat_template import ChatTemplate
from mtnlg.text.template_traits import traits_of
from support.chat_models import CHATML, FORM_TEMPLATES, POINT, TOOLS, ScriptedChat, byte_tokenizer, json_schema, user

pytestmark = pytest.mark.slow

TEMPLATES = FORM_TEMPLATES | {"no tools": CHATML}
POINT_A = {"label": 'é"}\\', "x": 3, "kind": "</tool_call>", "flags": [True]}
NAMED = {"type": "function", "function": {"name": "plot"}}
every_form = pytest.mark.parametrize("form", TEMPLATES)


def call(name, arguments, call_id="abcdefghi"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def written(form, *calls):
    """As the template writes them, not as the server's table does."""
    template = ChatTemplate({"chat_template": FORM_TEMPLATES.get(form, FORM_TEMPLATES["hermes"])})
    message = {"role": "assistant", "content": "", "tool_calls": [call(*each) for each in calls]}
    return template.render([message], add_generation_prompt=False).partition("\n")[2].removesuffix("<|im_end|>")


def chat(form, markers="special", **body):
    return ScriptedChat(byte_tokenizer(TEMPLATES[form], markers), **{"tools": TOOLS} | body)


def parsed(message):
    return [(name, json.loads(arguments)) for name, arguments in message.calls]


def tool(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


@every_form
def test_the_form_is_found_from_what_the_template_writes(form):
    misleading = "{# <tool_call> [TOOL_CALLS] <function= #}" + TEMPLATES[form]
    own = traits_of(ChatTemplate({"chat_template": misleading})).own_form
    assert (own.name if own else "no tools") == form


@every_form
@pytest.mark.parametrize("markers", ["text", "added", "special"])
def test_calls_are_read_however_they_are_chunked_or_cut(form, markers):
    calls = [("plot", POINT_A), ("clear", {})][: 1 if form == "llama3" else 2]
    lead = "Sure <[{.\n<|python_tag|>" if form == "llama3" else "Sure <[{.\n"
    scripted, text = chat(form, markers), lead + written(form, *calls)
    assert scripted.allows(text)
    whole = scripted.read(text, step=999)
    assert (whole.content, parsed(whole), whole.finish_reason) == ("Sure <[{.", calls, "tool_calls")
    assert whole.id_lengths == {9 if "mistral" in form else 29}
    assert scripted.read(text, step=1) == scripted.read(text, step=3) == whole
    cuts = [{"limit": limit} for limit in range(1, len(scripted.tokenizer.encode(text)))]
    for cut in cuts + [{"stop": text[start : start + 3]} for start in range(0, len(text) - 2, 5)]:
        part = scripted.read(text, **cut)
        assert part == scripted.read(text, step=999, **cut)
        assert "Sure <[{.\n".startswith(part.content)
        for (name, arguments), (whole_name, whole_arguments) in zip(part.calls, whole.calls, strict=False):
            assert name == whole_name and whole_arguments.startswith(arguments.removesuffix("\ufffd"))
        assert part.finish_reason != "tool_calls" or parsed(part) == calls[: len(part.calls)]


@every_form
def test_the_grammar_follows_tool_choice(form):
    plot, clear = written(form, ("plot", POINT_A)), written(form, ("clear", {}))
    twice = clear + clear if form == "llama3" else written(form, ("plot", POINT_A), ("plot", POINT_A))
    wrong = [written(form, ("f", {})), written(form, ("plot", {})), written(form, ("clear", {"a": 1})), plot + "x"]
    several = [twice] * (form != "llama3")
    only_clear = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clear"}}]}
    several += [f"{twice}\n", plot + plot] * twice.endswith("</tool_call>")  # As Nemotron and LFM write them.
    content = json.dumps({"a": 1}, indent=None if form == "llama3" else 2)
    for body, good, bad in [
        ({}, ["", "Hi <tool_", '{"a": 1}', plot, *several], wrong),
        ({"tool_choice": "required"}, [clear, *several], ["", "Hi", f"Hi{clear}", *wrong]),
        ({"tool_choice": NAMED}, [plot], [clear, twice]),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": only_clear}}, [clear], [plot, "Hi"]),
        ({"tool_choice": "none"}, ["", "Hi <tool_"], [clear]),
        ({"parallel_tool_calls": False}, ["Hi", clear], [twice]),
        ({"response_format": {"type": "json_object"}}, [content, plot], ["Hi", "{" + " " * 50 + "}", *wrong]),
    ]:
        scripted = chat(form, **body)
        assert [text for text in good if not scripted.allows(text)] == [], body
        assert [text for text in bad if scripted.allows(text)] == [], body


@every_form
def test_json_content_is_not_taken_for_a_call(form):
    scripted = chat(form, response_format=json_schema({"type": "object", "properties": {"name": {"type": "string"}}}))
    for name in ("plot", "Ann", written(form, ("clear", {}))):
        text = json.dumps({"name": name})
        assert scripted.allows(text) and (scripted.read(text).content, scripted.read(text).calls) == (text, [])
    text = written(form, ("clear", {}))
    assert scripted.allows(text) and parsed(scripted.read(text)) == [("clear", {})]


@every_form
def test_whatever_the_grammar_allows_is_read_as_valid_calls(form):
    for message in chat(form, tool_choice="required").samples(12):
        assert (message.content, message.finish_reason) == ("", "tool_calls")
        for name, arguments in parsed(message):
            jsonschema.validate(arguments, POINT if name == "plot" else {"const": {}})


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("llama3", '<|python_tag|>{"name": "clear", "parameters": {}}'),
        ("llama3", '\n{"type": "function", "name": "clear", "parameters": {}}'),
        ("qwen-xml", "Sure.\n<function=clear>\n</function>\n</tool_call>"),
        ("mistral-list", '[TOOL_CALLS][{"name": "clear", "arguments": {}}]'),
        ("mistral-call-id", "[TOOL_CALLS]clear[ARGS]{}"),
    ],
)
def test_what_models_write_beside_their_templates_form(form, text):
    for scripted in (chat(form, "text"), chat(form)):
        assert scripted.allows(text) and not scripted.allows(text.replace("clear", "other"))
        assert parsed(scripted.read(text)) == [("clear", {})] and scripted.read(text).content in ("", "Sure.")
    assert not chat(form, tool_choice="none").allows(text)


STRING, NULL = {"type": "string"}, {"type": "null"}
TYPED = {
    "$defs": {
        "Unit": {"enum": ["1", "km"]},
        "Node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}},
    },
    "properties": {
        "text": STRING,
        "count": {"type": "integer", "minimum": 1},
        "on": {"type": "boolean"},
        "maybe": {"anyOf": [STRING, NULL]},
        "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, NULL]},
        "code": STRING | {"pattern": r"^[A-Z]/\d$"},
        "day": STRING | {"format": "date"},
        "node": {"$ref": "#/$defs/Node"},
        "any": {},
    },
    "additionalProperties": {"type": "number"},
}


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("text", ["12", "true", "", '"a"', "{}"], []),
        ("count", [12], [0, "x"]),
        ("on", [True, False], [1]),
        ("maybe", ["12", None], []),
        ("unit", ["1", "km", None], ["m"]),
        ("code", ["A/1"], ["A/12", "a/1"]),
        ("day", ["2024-02-29"], ["2023-02-29"]),
        ("node", [{"next": {"next": {}}}], [{"last": 1}, []]),
        ("any", ["x", 1.5, [1], None], []),
        ("other", [1.5], ["x"]),
    ],
)
def test_tagged_arguments_have_their_schemas_types(key, good, bad):
    scripted = chat("qwen-xml", tools=tool(TYPED))
    for value in good:
        text = written("qwen-xml", ("f", {key: value}))
        assert scripted.allows(text) and scripted.read(text).calls == [("f", json.dumps({key: value}))]
    assert [value for value in bad if scripted.allows(written("qwen-xml", ("f", {key: value})))] == []


PIECES = ["<", "<tool_call>", "}", "{", "\n", "</tool_call>", "</function>", "[ARGS]", '"', "\\", "é", " ", "\n</para"]


@settings(max_examples=60)
@given(st.sampled_from(list(TEMPLATES)), st.lists(st.sampled_from(PIECES)).map("".join), st.integers(1, 9))
def test_markers_inside_a_string_are_its_text(form, value, step):
    scripted, text = chat(form, tools=tool({"properties": {"a": STRING}})), written(form, ("f", {"a": value}))
    assert scripted.allows(text) and parsed(scripted.read(text, step)) == [("f", {"a": value})]


@pytest.mark.parametrize(
    "template",
    [
        *TEMPLATES.values(),
        CHATML.replace("in messages", "in messages if message.role != 'system'"),
        "{% for m in messages %}{{ raise_exception('No') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
        + CHATML,
        "{% for t in tools or [] %}{{ t.function.description + t.function.parameters.type }}{% endfor %}"
        + FORM_TEMPLATES["hermes"],
    ],
    ids=[*TEMPLATES, "skips system", "alternates", "needs descriptions"],
)
def test_an_agents_history_reaches_every_template(template):
    messages = [
        {"role": "system", "content": "Rule1"},
        {"role": "developer", "content": "Rule2"},
        *user("Ask1"),
        *user("Ask2"),
        {"role": "assistant", "tool_calls": [call("plot", '{"label": "Cut1', "call_1"), call("plot", {"x": "Whole1"})]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "Result2"},
        {"role": "tool", "tool_call_id": "call_1", "content": "Result1"},
        *user("Ask3"),
        {"role": "assistant", "content": ""},
        {"role": "system", "content": "Rule3"},
        *user("Ask4"),
    ]
    words = ["Rule1", "Rule2", "Rule3", "Ask1", "Ask2", "Ask3", "Ask4", "Cut1", "Whole1", "Result1", "Result2"]
    for tools in (TOOLS, None):
        prompt = ScriptedChat(byte_tokenizer(template), messages=messages, tools=tools).prompt_text
        assert [prompt.count(word) for word in words] == [1] * len(words)
        assert ("Draws a point." in prompt) == bool(tools)


def refusing(condition, template):
    return "{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}" + template


def losing(first, template):
    """The template skips the first message on that condition."""
    return "{% set messages = messages[1:] if " + first + " else messages %}" + template


SYSTEM, GREETING = {"role": "system", "content": "Rule1"}, {"role": "assistant", "content": "Hello1"}
LOOP = [
    {"role": "assistant", "tool_calls": [call("plot", {"x": "Whole1"})]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "Result1"},
]


@pytest.mark.parametrize(
    "template",
    [
        refusing("(messages | rejectattr('role', 'eq', 'system') | first).role != 'user'", TEMPLATES["mistral"]),
        refusing("'user' not in messages | map(attribute='role')", TEMPLATES["qwen-xml"]),
        losing("tools and messages[0].role == 'assistant'", TEMPLATES["llama3"]),
        losing("messages[0].role == 'system' and messages[-1].role != 'user'", TEMPLATES["mistral-list"]),
    ],
    ids=["Mistral", "Qwen3.5", "Llama 3.1", "Mistral Nemo"],
)
def test_a_chat_need_not_begin_or_end_with_the_user(template):
    for messages in ([SYSTEM], [SYSTEM, GREETING, *user("Ask1")], [*LOOP, *user("Ask1")], [SYSTEM, *user("A1"), *LOOP]):
        for tools in (TOOLS, None):
            prompt = ScriptedChat(byte_tokenizer(template), messages=messages, tools=tools).prompt_text
            assert re.findall("[A-Z][a-z]*1", prompt) == re.findall("[A-Z][a-z]*1", json.dumps(messages))


TURNS = "messages | rejectattr('role', 'eq', 'tool') | rejectattr('tool_calls') | map(attribute='role') | join"
ALTERNATING = refusing(f"'assistantassistant' in {TURNS} or 'useruser' in {TURNS}", "")


def dropping_text(template):
    return template.replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}")


@pytest.mark.parametrize(
    ("template", "empty_questions"),
    [
        (ALTERNATING + TEMPLATES["mistral"], 0),
        (ALTERNATING + dropping_text(TEMPLATES["mistral-list"]), 1),
        (dropping_text(TEMPLATES["llama3"]), 0),
    ],
    ids=["Mistral Small", "Mistral Nemo", "Llama 3.1"],
)
def test_text_before_or_beside_a_past_call_reaches_the_model(template, empty_questions):
    for loop in ([GREETING, *LOOP], [LOOP[0] | GREETING, LOOP[1]]):
        for later in ([], user("Next1"), [{"role": "assistant", "content": "Done1"}, *user("Next1")]):
            messages = [*user("Ask1"), *loop, *later]
            prompt = ScriptedChat(byte_tokenizer(template), messages=messages, tools=TOOLS).prompt_text
            expected = ["Ask1", "Hello1", "Whole1", "Result1", *(each["content"] for each in later)]
            assert re.findall("[A-Z][a-z]*1", prompt) == expected
            assert prompt.count("user\n<|im_end|>") == empty_questions


def test_a_chat_that_the_template_takes_gets_no_empty_question():
    for messages in ([SYSTEM], [SYSTEM, GREETING, *user("Ask1")], LOOP):
        prompt = ScriptedChat(byte_tokenizer(TEMPLATES["hermes"]), messages=messages, tools=TOOLS).prompt_text
        assert "user\n<|im_end|>" not in prompt


def test_tools_that_hermess_template_cannot_write_go_into_the_system_message():
    tokenizer = byte_tokenizer(refusing("tools and 'null' in tools | tojson", TEMPLATES["hermes"]))
    assert ScriptedChat(tokenizer, tools=TOOLS[1:]).prompt_text.startswith("<|im_start|>tools")
    prompt = ScriptedChat(tokenizer, tools=TOOLS).prompt_text
    assert prompt.startswith("<|im_start|>system")
    assert "Draws a point." in prompt


def test_special_markers_that_the_server_writes_are_tokens_and_a_users_are_text():
    def count(text):
        past = {"role": "assistant", "tool_calls": [call("clear", {"a": text})]}
        scripted = chat(
            "no tools", messages=[*user(text), past, {"role": "tool", "tool_call_id": "a", "content": text}]
        )
        return scripted.prompt.count(*scripted.tokenizer.encode("<tool_call>"))

    assert count("<tool_call>") == count("a") == 2
