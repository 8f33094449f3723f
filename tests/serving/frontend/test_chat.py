"""Chat through the `openai` package, against a server with two ranks."""

import json

import jsonschema
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from mtnlg_serve import LLM
from mtnlg_serve.frontend.openai.chat_schemas import ChatResponse
from support.chat_models import END, POINT, TOOLS, json_schema, save_chat_model, user
from support.servers import Server

SCHEMAS = {"plot": POINT, "clear": {"const": {}}}
PLOT = {"type": "function", "function": {"name": "plot"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def chat_server(folder):
    with Server(folder, "--tp", 2) as running:
        yield running
        assert running.process.poll() is None
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def create(chat_server):
    return lambda **body: chat_server.openai.chat.completions.create(**{"model": "tiny", "messages": user("Hi")} | body)


def test_two_ranks_reply_as_one_does(create, folder):
    with LLM(folder) as llm:
        for body in ({"max_tokens": 12}, {"response_format": json_schema(POINT)}):
            wanted, reply = llm.chat(user("Hi"), seed=3, n=3, **body), create(seed=3, n=3, **body)
            assert [choice.message.content for choice in reply.choices] == [each.content for each in wanted]
            assert reply.usage.prompt_tokens == len(wanted[0].prompt_token_ids)
            assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in wanted)


def test_options_are_honoured(create):
    ended = create(logit_bias={str(END): 100}, logprobs=True).choices[0]
    assert (ended.message.content, ended.finish_reason, ended.logprobs.content) == ("", "stop", [])
    reply = create(max_completion_tokens=9, temperature=0, logprobs=True, top_logprobs=3, store=False, user="me")
    ChatResponse.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (reply.object, choice.finish_reason, len(choice.logprobs.content)) == ("chat.completion", "length", 9)
    for entry in choice.logprobs.content:
        assert [len(entry.top_logprobs), entry.top_logprobs[0].bytes] == [3, entry.bytes]
    text = choice.message.content
    assert create(max_tokens=9, temperature=0, stop=text[3:5]).choices[0].message.content == text.split(text[3:5])[0]


def test_characters_that_span_tokens_have_their_raw_bytes(create):
    choice = create(response_format=json_schema({"const": "日本語🙂"}), logprobs=True).choices[0]
    assert json.loads(choice.message.content) == "日本語🙂"
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == choice.message.content.encode()


def test_the_client_parses_structured_output(chat_server):
    class Verdict(pydantic.BaseModel):
        sure: bool
        stars: int = pydantic.Field(ge=1, le=5)

    reply = chat_server.openai.chat.completions.parse(model="tiny", messages=user("Hi"), response_format=Verdict, n=4)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Verdict] * 4


def test_json_object_gives_an_object(create):
    closers = {str(ord(character) - ord("!") + 1): 9 for character in '"}]'}
    reply = create(response_format={"type": "json_object"}, logit_bias=closers, seed=1, n=4, max_tokens=300)
    assert [type(json.loads(choice.message.content)) for choice in reply.choices] == [dict] * 4


@pytest.mark.parametrize("tool_choice", ["required", PLOT])
def test_calls_follow_their_schemas_and_go_back_into_the_history(create, tool_choice):
    body = {"tools": TOOLS, "tool_choice": tool_choice, "seed": 2, "logit_bias": {str(END): 3}}
    reply = create(n=4, **body)
    ChatResponse.model_validate(reply.to_dict())
    for choice in reply.choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        for call in choice.message.tool_calls:
            jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
            assert tool_choice == "required" or call.function.name == "plot"
    message = reply.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in message.tool_calls]
    for spelling in (message, message.model_dump()):
        second = create(messages=[*user("Hi"), spelling, *results], tools=TOOLS, tool_choice="none", max_tokens=4)
        assert second.choices[0].message.tool_calls is None


def summary(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    entries = [(entry.bytes, entry.logprob) for entry in choice.logprobs.content]
    return choice.message.role, choice.message.content or "", calls, entries, choice.finish_reason


@settings(max_examples=20)
@given(
    text=st.text(max_size=12),
    seed=st.integers(0, 1000),
    max_tokens=st.integers(0, 120),
    stop=st.lists(st.sampled_from(["e ", "th", "é", '": ', "}\n"]), max_size=1),
    held=st.sampled_from(
        [{}, {"response_format": json_schema(POINT)}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"}]
    ),
)
def test_streamed_equals_unstreamed(create, text, seed, max_tokens, stop, held):
    body = {"messages": user(text), "seed": seed, "max_tokens": max_tokens, "stop": stop, "n": 2, "logprobs": True}
    whole, state = create(**body, **held), ChatCompletionStreamState()
    for chunk in create(**body, **held, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    assert streamed.usage == whole.usage


def test_every_chunk_can_carry_the_usage_so_far(create):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(create(max_tokens=20, stream=True, stream_options=options, extra_body={"ignore_eos": True}))
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[-2:] == [20, 20]


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("messages", {"messages": []}),
        ("messages", {"messages": [{"role": "user"}]}),
        ("messages", {"messages": [{"role": "tool", "content": "x"}]}),
        ("messages", {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}),
        ("messages", {"messages": user("word " * 3000)}),
        ("max_tokens", {"max_tokens": 1, "max_completion_tokens": 2}),
        ("max_tokens", {"max_tokens": 5000}),
        ("temperature", {"temperature": -1}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("logit_bias", {"logit_bias": {"60000": 1}}),
        ("store", {"store": True}),
        ("functions", {"functions": [{"name": "f"}]}),
        ("reasoning_effort", {"reasoning_effort": "low"}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS[1:], "tool_choice": PLOT}),
        ("tools", {"tools": TOOLS * 2}),
        ("tools", {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"$ref": "#/no"}}}]}),
        ("response_format", {"response_format": {"type": "json_schema"}}),
        ("response_format", {"response_format": json_schema({"type": "point"})}),
        ("ignore_eos", {"tools": TOOLS, "extra_body": {"ignore_eos": True}}),
        ("temprature", {"extra_body": {"temprature": 1}}),
    ],
)
def test_refusals_name_the_field(create, field, body):
    with pytest.raises(openai.BadRequestError) as caught:
        create(**body)
    assert caught.value.param == field and field in caught.value.message
