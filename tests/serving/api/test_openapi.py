"""The OpenAPI document is true of each route's replies."""

import jsonschema
import pytest

from support.servers import events

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "additionalProperties": False}}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "logprobs": True, "top_logprobs": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
TRITON = {"id": "1", "input_ids": [1], "parameters": {"logprobs": 1, "return_finish_reason": True, "top_k": None}}
BODIES = {
    "/v1/completions": [{"prompt": "a", "echo": True, "logprobs": 1} | more for more in ({}, STREAM)],
    "/v1/chat/completions": [
        CHAT | x | y for x in ({}, STREAM) for y in ({}, {"tools": [TOOL], "tool_choice": "required"})
    ],
    "/v1/responses": [
        {"input": "Hi", "max_output_tokens": 40, "stream": stream} | more
        for stream in (False, True)
        for more in ({}, {"tools": [{"type": "function", **TOOL["function"]}], "tool_choice": "required"})
    ],
    "/v1/messages": [
        {"messages": CHAT["messages"], "max_tokens": 40, "stream": stream} | more
        for stream in (False, True)
        for more in ({}, {"tools": [{"name": "f", "input_schema": {"type": "object"}}], "tool_choice": {"type": "any"}})
    ],
    "/v1/responses/input_tokens": [{"input": "Hi"}],
    "/v1/messages/count_tokens": [{"messages": CHAT["messages"]}],
    "/v1/detokenize": [{"token_ids": [[1, 2]]}],
    "/v2/models/{name}/infer": [{"inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]}]}],
    "/v1/answer": [{"context": "A b.", "question": "C?", "extractive": None}],
    "/v1/choose": [{"prompt": "a", "choices": ["b", "c"], "model": "tiny"}],
    "/v1/reason": [{"question": "a", "max_tokens": 5}],
    "/v1/summarize": [{"text": "a", "max_tokens": 5}],
    "/v1/tokenize": [{"texts": ["a b", ""]}],
    "/v1/likelihoods": [{"questions": [{"context": [1], "choices": [[2, 3], [2]]}]}],
    "/v2/models/{name}/generate": [TRITON, TRITON | {"n": 2}],
    "/v2/models/{name}/generate_stream": [TRITON, TRITON | {"n": 2}],
}


@pytest.fixture(scope="module")
def document(talker):
    return talker.http.get("/openapi.json").json()


def check(document, schema, value):
    jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(value)


def check_reply(document, operation, response):
    media_type = response.headers["content-type"].partition(";")[0]
    described = operation["responses"][str(response.status_code)]["content"][media_type]
    if media_type == "text/event-stream":
        found = list(events(response))
        assert found
        check(document, {"items": described["x-itemSchema"]}, found)
    else:
        check(document, described["schema"], response.json() if "json" in media_type else response.text)


def test_every_route_answers_as_described(talker, document):
    for path, methods in document["paths"].items():
        ((method, operation),) = methods.items()
        for body in BODIES[path] if method == "post" else [None]:
            if body:
                check(document, operation["requestBody"]["content"]["application/json"]["schema"], body)
            response = talker.http.request(method, path.format(name="tiny"), json=body)
            assert response.status_code == 200, response.text
            check_reply(document, operation, response)


@pytest.mark.parametrize("path", BODIES)
def test_a_body_that_the_document_forbids_is_refused_as_described(talker, document, path):
    operation, body = document["paths"][path]["post"], BODIES[path][0] | {"colour": "red"}
    with pytest.raises(jsonschema.ValidationError):
        check(document, operation["requestBody"]["content"]["application/json"]["schema"], body)
    response = talker.http.post(path.format(name="tiny"), json=body)
    assert response.status_code == 400
    check_reply(document, operation, response)
