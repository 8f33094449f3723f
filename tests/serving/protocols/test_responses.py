"""/v1/responses, as the openai package sees it."""

import functools
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.scripted_model import ANSWER, CONTEXT, THOUGHT

pytestmark = pytest.mark.slow


class Place(pydantic.BaseModel):
    """Goes to a city."""

    city: Literal["Paris", "日本"]


FUNCTION = {"name": "go", "description": "Goes to a city.", "parameters": Place.model_json_schema()}
TOOLS = [{"type": "function", **FUNCTION}, {"type": "function", "name": "rest"}]
CALL = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "go"}}
HI = [{"role": "user", "content": "Hi"}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def create(scripted):
    return functools.partial(scripted.openai.responses.create, model="tiny", input="Hi", temperature=0)


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def test_thinking_and_the_answer_are_items(scripted, create):
    response = create(metadata={"run": "1"}, store=True, include=["reasoning.encrypted_content"], truncation="auto")
    Response.model_validate(response.to_dict())
    assert (response.output[0].content[0].text, response.output_text) == (THOUGHT, ANSWER)
    assert (response.status, response.metadata) == ("completed", {"run": "1"})
    assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (8, 4)
    assert create(reasoning={"summary": "auto"}).output[0].summary[0].text == THOUGHT
    assert [item.type for item in create(reasoning={"effort": "none"}).output] == ["message"]
    with pytest.raises(openai.NotFoundError):
        scripted.openai.responses.retrieve(response.id)


@pytest.mark.parametrize(
    "more", [{}, {"reasoning": {"summary": "auto"}}, CALL, CALL | {"max_output_tokens": 40}, {"max_output_tokens": 2}]
)
def test_a_stream_has_every_event_and_adds_up_to_the_whole_reply(scripted, more):
    body = {"input": "Hi", "temperature": 0} | more
    with scripted.http.stream("POST", "/v1/responses", json=body | {"stream": True}) as response:
        lines = [line for line in response.iter_lines() if line]
    found = [json.loads(line.removeprefix("data: ")) for line in lines[1::2]]
    assert lines[::2] == [f"event: {EVENT.validate_python(event).type}" for event in found]
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    whole, streamed = scripted.http.post("/v1/responses", json=body).json(), found[-1]["response"]
    assert without_ids(streamed["output"]) == without_ids(whole["output"])
    kinds = [event["type"].removeprefix("response.") for event in found]
    assert (kinds[:2], kinds[-1]) == (["created", "in_progress"], whole["status"])
    for index, item in enumerate(streamed["output"]):
        added, *middle, done = (event for event in found if event.get("output_index") == index)
        assert (added["item"]["status"], done["item"]) == ("in_progress", item)
        assert {event["item_id"] for event in middle} == {item["id"]}
        text = item["arguments"] if "arguments" in item else (item["content"] or item["summary"])[0]["text"]
        assert "".join(event.get("delta", "") for event in middle) == text
        stages = [event["type"].rpartition(".")[2] for event in middle if "delta" not in event]
        assert stages == (["done"] if "arguments" in item else ["added", "done", "done"])


def test_the_helpers_parse_and_what_they_return_can_be_sent_back(scripted):
    responses, options = scripted.openai.responses, {"model": "tiny", "temperature": 0}
    parsed = responses.parse(input=HI, text_format=Place, **options)
    assert isinstance(parsed.output_parsed, Place)
    tools = [openai.pydantic_function_tool(Place)]
    with responses.stream(input=HI, tools=tools, tool_choice="required", **options) as stream:
        thinking, call = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Place)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "There."}
    for form in (lambda item: item, lambda item: item.model_dump(warnings=False)):
        items = [*HI, *map(form, parsed.output), *HI, form(thinking), form(call), result]
        assert responses.parse(input=items, tools=tools, **options).output_text == ANSWER


def test_items_give_the_prompt_of_the_same_chat(create, chat_tokens):
    calls = [{"name": "go", "arguments": json.dumps({"city": city})} for city in ("Paris", "日本")]
    items = [
        {"role": "developer", "content": "Or not."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text} for text in "ab"]},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Both, then."}]},
        {"role": "assistant", "content": "Going."},
        *({"type": "function_call", "call_id": f"c{x}", **call} for x, call in enumerate(calls)),
        *({"type": "function_call_output", "call_id": f"c{x}", "output": "Done."} for x in range(2)),
    ]
    tool_calls = [{"id": f"c{x}", "function": call} for x, call in enumerate(calls)]
    messages = [
        {"role": "system", "content": "Be brief.\nOr not."},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "Going.", "reasoning_content": "Both, then.", "tool_calls": tool_calls},
        *({"role": "tool", "tool_call_id": f"c{x}", "content": "Done."} for x in range(2)),
    ]
    expected = chat_tokens(messages, tools=[{"type": "function", "function": FUNCTION}])
    usage = create(instructions="Be brief.", input=items, tools=TOOLS[:1]).usage
    assert usage.input_tokens == expected
    # The cache holds the chat's prompt, so only an equal one can hit nearly whole.
    assert expected - 32 <= usage.input_tokens_details.cached_tokens < expected


def test_a_cut_reply_is_incomplete_and_can_be_sent_back(create):
    cut = create(max_output_tokens=create(**CALL).usage.output_tokens - 16, **CALL)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in cut.output] == [
        ("reasoning", "completed"),
        ("function_call", "incomplete"),
    ]
    assert create(input=[*HI, *cut.output, *HI], max_output_tokens=100 * CONTEXT).output_text == ANSWER


def test_a_namespaces_function_is_called_and_sent_back_by_its_own_name(scripted, create, chat_tokens):
    space = "mcp__" + "m" * 70
    tools = [{"type": "namespace", "name": space, "description": "Trips.", "tools": TOOLS[:1]}]
    with scripted.openai.responses.stream(model="tiny", input=HI, tools=tools, tool_choice="required") as stream:
        calls = [event.item for event in stream if event.type.startswith("response.output_item")][-2:]
    assert [(call.namespace, call.name) for call in calls] == [(space, "go")] * 2
    call, name = calls[-1], f"{space}.go"
    result = {"type": "function_call_output", "call_id": call.call_id, "namespace": space, "output": "There."}
    messages = [
        *HI,
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": name, "arguments": call.arguments}}]},
        {"role": "tool", "tool_call_id": "c", "content": "There."},
    ]
    function = FUNCTION | {"name": name, "description": "Trips.\nGoes to a city."}
    expected = chat_tokens(messages, tools=[{"type": "function", "function": function}])
    assert create(input=[*HI, call, result], tools=tools).usage.input_tokens == expected


def test_allowed_tools_narrow_the_choice(create):
    for name in ("go", "rest"):
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
        assert create(tools=TOOLS, tool_choice=choice).output[-1].name == name


@pytest.mark.parametrize(
    ("more", "start", "fix"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "items in `input`"),
        ({"conversation": {"id": "c"}}, "conversation", "items in `input`"),
        ({"background": True}, "background", "Leave it out"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "run the tool in the client"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "no hosted tools"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0", "set `store` to false"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0", "only text"),
        ({"input": HI * 4097}, "input", "at most 4096"),
        ({"input": []}, "input", "Give a text"),
        ({"input": "a " * CONTEXT}, "input", "context"),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
        ({"temperature": -1}, "temperature", "greater"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}, "strict": True}}},
            "text.format",
            "schema",
        ),
        ({"text": {"format": {"type": "json_schema", "name": "\ud800", "schema": {}}}}, "text", "nicode"),
        ({"text": {"verbosty": "low"}}, "text.verbosty", "not permitted"),
        ({"instruction": "a"}, "'instruction'", "instructions"),
    ],
)
def test_a_refusal_names_the_field_and_the_fix(scripted, more, start, fix):
    response = scripted.http.post("/v1/responses", content=json.dumps({"input": "Hi"} | more))
    error = response.json()["error"]
    assert response.status_code == 400
    assert error["param"].partition(".")[0] in more
    assert error["message"].startswith(start), error
    assert fix in error["message"]
    assert (error["code"] == "context_length_exceeded") == (fix == "context")


def test_the_count_of_an_input_is_that_of_the_usage(scripted, create):
    count = functools.partial(scripted.openai.responses.input_tokens.count, model="tiny", input="Hi")
    for more in ({}, {"instructions": "Be brief.", **CALL}):
        assert count(**more).input_tokens == create(max_output_tokens=1, **more).usage.input_tokens
    assert count(input="a" * CONTEXT * 4).input_tokens > CONTEXT
    with pytest.raises(openai.NotFoundError):
        count(model="other")
