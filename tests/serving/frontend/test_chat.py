"""Chat through the `openai` package, against a server with two ranks."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState

from mtnlg_serve import LLM
from mtnlg_serve.frontend.openai.chat import _UNSUPPORTED
from mtnlg_serve.frontend.openai.chat_request import ChatRequest
from mtnlg_serve.frontend.openai.chat_schemas import ChatResponse
from mtnlg_serve.v1 import service_pb2 as pb
from support.chat_models import CHATML, END, POINT, TOOLS, json_schema, save_chat_model, user
from support.servers import Server

CALL_TOKEN, END_THINK_TOKEN = END + 1, END + 4
SCHEMAS = {"plot": POINT, "clear": {"const": {}}}
PLOT = {"type": "function", "function": {"name": "plot"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    markers = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    return save_chat_model(tmp_path_factory.mktemp("chat"), CHATML + "{{ cue }}", markers=markers)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def chat_server(folder):
    with Server(folder, "--tp", 2) as running:
        yield running
        assert running.process.poll() is None
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def create(chat_server):
    return lambda **body: chat_server.openai.chat.completions.create(**{"model": "tiny", "messages": user("Hi")} | body)


@pytest.mark.slow
def test_two_ranks_reply_as_one_does(create, llm):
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


def test_what_the_clients_helpers_return_can_be_sent_back(chat_server, create):
    class Switch(pydantic.BaseModel):
        on: bool

    helpers, ask = chat_server.openai.chat.completions, {"model": "tiny", "messages": user("Hi"), "seed": 1}
    calling = {
        "tools": [openai.pydantic_function_tool(Switch)],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    with helpers.stream(**ask, **calling, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    cuts = [create(seed=1, **calling, max_tokens=streamed.usage.completion_tokens - fewer) for fewer in range(1, 12)]
    assert any(call.function.arguments[-1:] != "}" for cut in cuts for call in cut.choices[0].message.tool_calls or ())
    for reply in (helpers.parse(**ask, response_format=Switch), helpers.parse(**ask, **calling), streamed, *cuts):
        message = reply.choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in message.tool_calls or ()]
        forms = (message, message.model_dump(warnings=False))
        sizes = {create(messages=[*user("Hi"), form, *results], max_tokens=1).usage.prompt_tokens for form in forms}
        assert len(sizes) == 1


def test_what_cannot_change_a_reply_does_not(create):
    def reply(note, arguments, **body):
        call = {"id": "a", "type": "function", "function": {"name": "clear", "arguments": arguments} | note} | note
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "Hi"} | note]} | note,
            {"role": "assistant", "tool_calls": [call]} | note,
            {"role": "tool", "tool_call_id": "a", "content": "done"} | note,
        ]
        return create(messages=messages, tools=[TOOLS[1] | note], seed=1, max_tokens=9, **body).choices[0].message

    notes = {"cache_control": {"type": "ephemeral"}, "provider_specific_fields": {"refusal": None}, "index": 0}
    notes |= {"annotations": [{}], "status": "completed", "thinking_blocks": [], "images": [], "audio": None}
    inert = {"metadata": {"a": "b"}, "store": True, "service_tier": "flex", "prompt_cache_key": "k", "stop": ""}
    inert |= {"prompt_cache_options": {"ttl": "30m"}, "prompt_cache_retention": "24h", "safety_identifier": "me"}
    inert |= {"prediction": {"type": "content", "content": "x"}, "verbosity": "medium", "reasoning_effort": "low"}
    inert |= {"modalities": ["text"], "functions": [], "stream_options": {"include_obfuscation": True}, "user": "me"}
    assert reply(notes, {"a": 1}, **inert, extra_body={"min_tokens": 0}) == reply({}, '{"a": 1}')


def test_every_field_of_the_clients_request_is_known():
    fields = openai.types.chat.completion_create_params.CompletionCreateParamsStreaming.__annotations__.keys()
    assert fields - ChatRequest.model_fields.keys() == _UNSUPPORTED.keys()


@pytest.mark.parametrize("part", ["image_url", "input_audio", "file"])
def test_media_are_refused_as_such(create, part):
    with pytest.raises(openai.BadRequestError, match=f"{part}.*reads only text"):
        create(messages=user([{"type": "text", "text": "Hi"}, {"type": part, part: {}}]))


def test_a_model_that_opens_with_a_special_marker_makes_a_call(create):
    choice = create(tools=TOOLS[1:], parallel_tool_calls=False, logit_bias={str(CALL_TOKEN): 100}).choices[0]
    assert (choice.message.content, [call.function.name for call in choice.message.tool_calls]) == (None, ["clear"])


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", "no"]}, "chat_template_kwargs": {"cue": "<think>"}}, "yes|no"),
        (
            {
                "structured_outputs": {"regex": r"\d{3}"},
                "messages": [*user("Hi"), {"role": "assistant", "content": "<think>So"}],
                "continue_final_message": True,
            },
            "[0-9]{3}",
        ),
    ],
)
def test_free_reasoning_precedes_a_constrained_answer_on_every_interface(chat_server, create, llm, fields, pattern):
    fields, sampling = {"messages": user("Hi")} | fields, {"seed": 2, "logit_bias": {END_THINK_TOKEN: 4}, "n": 3}
    wanted = [(each.reasoning_content, each.content) for each in llm.chat(**fields, **sampling)]
    assert any(thought for thought, _ in wanted) and all(re.fullmatch(pattern, answer) for _, answer in wanted)

    whole, state = create(**sampling, extra_body=fields), ChatCompletionStreamState()
    for chunk in create(**sampling, extra_body=fields, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    counts = set()
    for reply in (whole, state.current_completion_snapshot):
        assert [(getattr(x.message, "reasoning_content", ""), x.message.content) for x in reply.choices] == wanted
        counts.add(reply.usage.completion_tokens_details.reasoning_tokens)

    variables = json.dumps(fields.get("chat_template_kwargs", {}))
    request = pb.ChatRequest(**fields | {"chat_template_kwargs": variables}, sampling=sampling)
    for responses in ([chat_server.grpc.Chat(request)], list(chat_server.grpc.ChatStream(request))):
        parts = [[x for each in responses for x in each.choices if x.index == index] for index in range(3)]
        assert [("".join(x.reasoning_content for x in xs), "".join(x.content for x in xs)) for xs in parts] == wanted
        counts.add(responses[-1].usage.reasoning_tokens)
    assert len(counts) == 1 and 0 < counts.pop() <= whole.usage.completion_tokens - 3


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}/[a-c]"}}, "[0-9]{3}/[a-c]"),
        ({"guided_choice": ["a.b", "<think>!"]}, r"a\.b|<think>!"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_completions_follow_a_regex_a_choice_or_a_schema(chat_server, body, pattern):
    reply = chat_server.openai.completions.create(model="tiny", prompt="Hi", n=8, seed=1, extra_body=body)
    assert all(re.fullmatch(pattern, choice.text) for choice in reply.choices)


def test_vllms_options_reach_the_engine(create):
    def usage(**more):
        return create(messages=user("word " * 60), max_tokens=9, logit_bias={str(END): 100}, extra_body=more).usage

    assert usage(min_tokens=5).completion_tokens == 6 and usage(truncate_prompt_tokens=7).prompt_tokens == 7
    assert [usage(cache_salt=salt).prompt_tokens_details.cached_tokens > 0 for salt in "aab"] == [False, True, False]


def summary(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    entries = [(entry.bytes, entry.logprob) for entry in choice.logprobs.content]
    return choice.message.role, choice.message.content or "", calls, entries, choice.finish_reason


@settings(max_examples=10)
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
    cached = {"prompt_tokens_details"}
    assert streamed.usage.model_dump(exclude=cached) == whole.usage.model_dump(exclude=cached)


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
        ("verbosity", {"verbosity": "low"}),
        ("modalities", {"modalities": ["text", "audio"]}),
        ("messages", {"messages": [{"role": "assistant", "contnet": "x"}]}),
        ("messages", {"messages": [{"role": "assistant", "toolCalls": []}]}),
        ("messages", {"messages": user([{"type": "text"}])}),
        ("messages", {"messages": user([{}] * 20_000)}),
        ("messages", {"messages": [{"role": "assistant", "tool_calls": [{}] * 20_000}]}),
        ("messages", {"messages": [{}] * 5000}),
        ("guided_regex", {"extra_body": {"guided_regex": "(a"}}),
        ("guided_json", {"extra_body": {"guided_json": "{"}}),
        ("guided_choice", {"extra_body": {"guided_choice": ["a"] * 5000}}),
        ("guided_choice", {"extra_body": {"guided_regex": "a", "guided_choice": ["a"]}}),
        ("continue_final_message", {"extra_body": {"continue_final_message": True, "add_generation_prompt": True}}),
        ("functions", {"functions": [{"name": "f"}]}),
        ("reasoning_effort", {"reasoning_effort": "lo"}),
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
