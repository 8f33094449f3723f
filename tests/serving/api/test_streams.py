"""Streamed text equals unstreamed text, and every protocol gives the same."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtnlg_serve.v1 import service_pb2 as pb
from support import tiny
from support.servers import events, is_final, tensors

WIDE = "日本語🙂"
# Mostly parts of characters, so that these are made, broken and cut short.
BIAS = dict.fromkeys(tiny.tokenizer().encode(f"é{WIDE}ab "), 8.0)
PROMPTS = st.text(max_size=12)
OPTIONS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**31),
        "n": st.integers(1, 3),
        "max_tokens": st.integers(0, 60),
        "temperature": st.sampled_from([0.0, 1.0, 2.0]),
        "stop": st.lists(st.text("abé \ufffd", min_size=2, max_size=3), max_size=2),
        "logit_bias": st.sampled_from([{}, BIAS]),
    }
)
SOME = settings(max_examples=30)


def joined(parts):
    """The text of each choice, from (index, text) pairs."""
    texts = {}
    for index, text in parts:
        texts[index] = texts.get(index, "") + (text or "")
    return [texts[index] for index in sorted(texts)]


def triton_replies(server, prompt, options, stream):
    fields = {"stream": stream, "exclude_input_in_output": True}
    inputs = tensors(text_input=np.array([prompt], object), sampling_parameters=json.dumps(options), **fields)
    if not stream:
        yield server.triton.infer("tiny", inputs)
        return
    with server.triton_stream() as reply:
        server.triton.async_stream_infer("tiny", inputs)
        while not is_final(result := reply()):
            yield result
        yield result


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of the completions API.
@SOME
@given(PROMPTS, OPTIONS)
def test_completions(talker, prompt, options):
    found = {}
    for stream in (False, True):
        reply = talker.openai.completions.create(model="tiny", prompt=prompt, stream=stream, extra_body=options)
        found["openai", stream] = joined((x.index, x.text) for y in (reply if stream else [reply]) for x in y.choices)

        request = pb.GenerateRequest(prompt=prompt, sampling=options)
        replies = talker.grpc.GenerateStream(request) if stream else [talker.grpc.Generate(request)]
        found["mtnlg.v1", stream] = joined((x.index, x.text) for reply in replies for x in reply.choices)

        rows = (result.as_numpy("text_output") for result in triton_replies(talker, prompt, options, stream))
        found["triton", stream] = joined(pair for row in rows for pair in enumerate(map(bytes.decode, row)))

        body = {"text_input": prompt, "exclude_input_in_output": True, "parameters": options}
        response = talker.http.post("/v2/models/tiny/generate" + "_stream" * stream, json=body)
        rows = (reply["text_output"] for reply in (events(response) if stream else [response.json()]))
        found["generate", stream] = joined(x for row in rows for x in enumerate(row if options["n"] > 1 else [row]))
    assert found == dict.fromkeys(found, found["openai", False])
    assert len(found["openai", False]) == options["n"]


def chat_texts(server, content, options, schema=None):
    messages, found = [{"role": "user", "content": content}], []
    body = options | {"response_format": schema and {"type": "json_schema", "json_schema": {"schema": schema}}}
    request = pb.ChatRequest(messages=messages, sampling=options, json_schema=schema and json.dumps(schema))
    create = server.openai.chat.completions.create
    found.append(
        [choice.message.content for choice in create(model="tiny", messages=messages, extra_body=body).choices]
    )
    chunks = create(model="tiny", messages=messages, stream=True, extra_body=body)
    found.append(joined((choice.index, choice.delta.content) for chunk in chunks for choice in chunk.choices))
    for replies in ([server.grpc.Chat(request)], server.grpc.ChatStream(request)):
        found.append(joined((choice.index, choice.content) for reply in replies for choice in reply.choices))
    return found


@SOME
@given(PROMPTS, OPTIONS)
def test_chat(talker, content, options):
    first, *others = chat_texts(talker, content, options)
    assert (len(first), others) == (options["n"], [first] * 3)


@pytest.mark.parametrize(("max_tokens", "text"), [(40, f'"{WIDE}"'), (6, '"日\ufffd')])
def test_characters_that_span_tokens_stay_whole_unless_the_limit_cuts_them(talker, max_tokens, text):
    assert chat_texts(talker, "Hi", {"max_tokens": max_tokens, "seed": 1}, {"const": WIDE}) == [[text]] * 4
