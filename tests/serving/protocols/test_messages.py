"""/v1/messages, as the anthropic package sees it."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from support.scripted_model import ANSWER, CONTEXT, THOUGHT
from support.servers import events

pytestmark = pytest.mark.slow


class Place(pydantic.BaseModel):
    city: Literal["Paris", "日本"]


HI = [{"role": "user", "content": "Hi"}]
ASK = {"model": "tiny", "messages": HI, "max_tokens": 4096, "extra_body": {"temperature": 0}}
THINK = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
TOOL = {"name": "go", "description": "Goes to a city.", "input_schema": Place.model_json_schema()}
CALL = {"tools": [TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def client(scripted):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=scripted.url, api_key="none", max_retries=0, http_client=direct) as client:
        yield client


def summary(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


@pytest.mark.parametrize(
    ("more", "texts", "reason"),
    [
        ({"metadata": {"user_id": "a"}, "cache_control": {"type": "ephemeral"}}, [ANSWER], "end_turn"),
        (THINK, [THOUGHT, ANSWER], "end_turn"),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, ["", ANSWER], "end_turn"),
        ({"max_tokens": 1}, ["Hello"], "max_tokens"),
        ({"stop_sequences": ["friend", "re,"]}, ["Hello the"], "stop_sequence"),
        ({"messages": [*HI, {"role": "assistant", "content": "Hello"}]}, [" there, friend."], "end_turn"),
        (THINK | CALL, [THOUGHT, "go"], "tool_use"),
    ],
)
def test_the_whole_reply_and_the_stream_agree(client, scripted, more, texts, reason):
    whole = client.messages.create(**ASK | more)
    Message.model_validate(whole.to_dict())
    fields = {"text": "text", "thinking": "thinking", "tool_use": "name"}
    assert [getattr(block, fields[block.type]) for block in whole.content] == texts
    assert (whole.stop_reason, whole.stop_sequence) == (reason, "re," if "stop_sequences" in more else None)
    with client.messages.stream(**ASK | more) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    with scripted.http.stream("POST", "/v1/messages", json={"messages": HI, "stream": True} | more) as response:
        kinds = [EVENT.validate_python(event).type for event in events(response)]
    blocks = ["content_block_start", "content_block_stop"] * len(texts)
    assert [x for x in kinds if x != "content_block_delta"] == [
        "message_start",
        *blocks,
        "message_delta",
        "message_stop",
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_finishes_its_loop(client, stream):
    cities = []

    @anthropic.beta_tool
    def go(city: Literal["Paris", "日本"]) -> str:
        """Goes to a city."""
        cities.append(city)
        return "There."

    runner = client.beta.messages.tool_runner(tools=[go], tool_choice={"type": "any"}, stream=stream, **ASK, **THINK)
    for _ in runner:
        runner.set_messages_params(lambda params: {**params, "tool_choice": {"type": "auto"}})
    assert runner.until_done().content[-1].text == ANSWER
    assert len(cities) == 1


def test_parsed_and_cut_replies_can_be_sent_back(client):
    parsed = client.messages.parse(output_format=Place, **ASK)
    assert isinstance(parsed.parsed_output, Place)
    length = client.messages.create(**ASK, **CALL).usage.output_tokens
    cut = client.messages.create(**ASK | CALL | {"max_tokens": length - 16})
    assert (cut.stop_reason, cut.content[0].type) == ("max_tokens", "tool_use")
    for content in (parsed.content, cut.content, [block.model_dump(warnings=False) for block in parsed.content]):
        messages = [*HI, {"role": "assistant", "content": content}, *HI]
        assert client.messages.create(**ASK | {"messages": messages}).content[0].text == ANSWER


def test_blocks_give_the_prompt_of_the_same_chat(client, chat_tokens):
    system = [
        {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in ("Be kind.", "Or not.")
    ]
    reply = [
        {"type": "thinking", "thinking": "There, then.", "signature": "a"},
        {"type": "redacted_thinking", "data": "a"},
        {"type": "text", "text": "Going."},
        {"type": "tool_use", "id": "c", "name": "go", "input": {"city": "日本"}},
    ]
    found = [{"type": "text", "text": "No."}, {"type": "tool_reference", "tool_name": "go"}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": found, "is_error": True}
    turns = [*HI, *HI, {"role": "assistant", "content": reply}, {"role": "user", "content": [result]}]
    call = {"id": "c", "function": {"name": "go", "arguments": '{"city": "日本"}'}}
    messages = [
        {"role": "system", "content": "Be kind.\nOr not."},
        {"role": "user", "content": "Hi\nHi"},
        {"role": "assistant", "content": "Going.", "reasoning_content": "There, then.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "The tool failed.\nNo.\nThe tool go can be called."},
    ]
    function = {"name": "go", "description": TOOL["description"], "parameters": TOOL["input_schema"]}
    expected = chat_tokens(messages, tools=[{"type": "function", "function": function}])
    request = {"model": "tiny", "system": system, "messages": turns, "tools": [TOOL], **THINK}
    assert client.beta.messages.count_tokens(**request).input_tokens == expected
    usage = client.messages.create(max_tokens=1, **request).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == expected
    assert usage.input_tokens <= 32  # The cache holds the chat's prompt, so only an equal one can hit nearly whole.


def test_at_the_end_of_the_context(client):
    def say(count):
        return {"model": "tiny", "messages": [{"role": "user", "content": "Hello" * count}]}

    room = CONTEXT - client.messages.count_tokens(**say(0)).input_tokens
    full = client.messages.create(**ASK | say(room - 2))
    assert (full.content[0].text, full.stop_reason) == ("Hello there,", "model_context_window_exceeded")
    assert client.messages.count_tokens(**say(room + 5)).input_tokens == CONTEXT + 5
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**ASK | say(room + 5))


def test_models_keys_and_names(client):
    (model,) = client.models.list()
    assert ModelInfo.model_validate(model.to_dict()).id == "tiny"
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").messages.create(**ASK)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.NotFoundError, match=r"tiny.*not_found_error"):
        client.messages.count_tokens(model="other", messages=HI)


@pytest.mark.parametrize(
    ("more", "start", "fix"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages.0.content.0", "only text"),
        (
            {"messages": [{"role": "user", "content": [{"type": "thinking", "thinking": ""}]}]},
            "messages.0.content.0",
            "assistant",
        ),
        ({"messages": HI * 4097}, "messages", "at most 4096"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0", "input_schema"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "goo"}}, "tool_choice", "go"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers", "in the client"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management", "shorten"),
        ({"stop_sequences": ["a" * 300]}, "stop_sequences", "at most"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
            "output_config.format",
            "schema",
        ),
        ({"stop_sequence": ["a"]}, "'stop_sequence'", "stop_sequences"),
    ],
)
def test_a_refusal_names_the_field_and_the_fix(scripted, more, start, fix):
    response = scripted.http.post("/v1/messages", content=json.dumps({"messages": HI, "max_tokens": 9} | more))
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(start), error
    assert fix in error["message"]
