"""Triton's protocols, with tritonclient."""

import json

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from mtnlg_serve.api.triton import inference_pb2 as ours
from support import tiny
from support.servers import FOREVER, events, is_final, tensors, wait_until

PROMPT = "Héllo there"
IDS = tiny.tokenizer().encode(PROMPT)


def texts(result, name="text_output"):
    return [value.decode() for value in result.as_numpy(name)]


def completions(server, **options):
    return [choice["text"] for choice in server.post(prompt=PROMPT, **options).json()["choices"]]


def test_our_messages_load_beside_tritonclients_and_agree_with_them():
    def compare(mine):
        theirs = service_pb2.DESCRIPTOR.pool.FindMessageTypeByName(mine.full_name)
        for field in mine.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated)
        for nested in mine.nested_types:
            compare(nested)

    for message in ours.DESCRIPTOR.message_types_by_name.values():
        compare(message)
    assert set(ours.DataType.items()) <= set(triton.model_config_pb2.DataType.items())


def test_health_metadata_and_config(server):
    client = server.triton
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("tiny", "1")) == (True,) * 3
    assert not client.is_model_ready("other")
    assert client.get_server_metadata().name == "mtnlg"
    assert [(model.name, model.state) for model in client.get_model_repository_index().models] == [("tiny", "READY")]
    metadata, config = client.get_model_metadata("tiny"), client.get_model_config("tiny", as_json=True)["config"]
    assert (metadata.inputs[0].name, metadata.inputs[0].datatype) == ("text_input", "BYTES")
    assert config["input"][0] == {"name": "text_input", "data_type": "TYPE_STRING", "dims": ["1"], "optional": True}
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        client.get_model_metadata("tiny", "2")
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.port}") as web:
        assert (web.is_server_live(), web.is_server_ready(), web.is_model_ready("tiny", "1")) == (True,) * 3
        assert not web.is_model_ready("other")


def test_every_listed_input_is_taken_and_every_listed_output_is_given(server):
    metadata = server.triton.get_model_metadata("tiny")
    plain = {"BYTES": "", "BOOL": False, "INT32": 1, "UINT64": np.uint64(1), "FP32": 1.0}
    values = {tensor.name: plain[tensor.datatype] for tensor in metadata.inputs} | {"sampling_parameters": "{}"}
    values |= {"truncate_prompt_tokens": -1}
    del values["text_input"]
    outputs = [triton.InferRequestedOutput(tensor.name) for tensor in metadata.outputs]
    given = server.triton.infer("tiny", tensors(**values), outputs=outputs).get_response().outputs
    assert [(x.name, x.datatype, len(x.shape)) for x in given] == [
        (x.name, x.datatype, len(x.shape)) for x in metadata.outputs
    ]


def test_vllms_names_give_transformers_tokens_and_logprobs(server, gpt2):
    wishes = ["finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens"]
    options = json.dumps({"temperature": 0, "max_tokens": 7, "logprobs": 2})
    inputs = tensors(text_input=PROMPT, sampling_parameters=options, **{f"return_{wish}": True for wish in wishes})
    result, expected = server.triton.infer("tiny", inputs, request_id="mine"), gpt2.greedy(IDS, 7)
    assert (texts(result), result.get_response().id) == ([PROMPT + tiny.tokenizer().decode(expected)], "mine")
    assert texts(result, "finish_reason") == ["length"]
    assert [result.as_numpy(f"num_{side}_tokens").item() for side in ("input", "output")] == [len(IDS), 7]
    scores, places = gpt2.scores(IDS + expected)[-7:], json.loads(texts(result, "logprobs")[0])
    chosen = [place[str(token)] for token, place in zip(expected, places, strict=True)]
    assert [entry["logprob"] for entry in chosen] == pytest.approx(scores, abs=1e-4)
    assert {(entry["rank"], len(place)) for entry, place in zip(chosen, places, strict=True)} == {(1, 2)}
    assert result.as_numpy("cumulative_logprob").item() == pytest.approx(sum(scores), abs=1e-3)


@pytest.mark.parametrize("batched", [False, True])
def test_tensorrt_llms_names_and_request_parameters_sample_as_completions_do(server, batched):
    options = {"max_tokens": 40, "temperature": 0.8, "top_k": 30, "top_p": 0.9, "seed": 5}
    expected = completions(server, n=2, stop=["re", "z"], **options)
    fixed = {"text_input": PROMPT, "stop_words": ["re", "z"], "bad_words": "", "exclude_input_in_output": True}
    assert texts(server.triton.infer("tiny", tensors(batched, num_return_sequences=2, **fixed, **options))) == expected
    assert texts(server.triton.infer("tiny", tensors(batched, **fixed), parameters=options | {"n": 2})) == expected


def test_token_ids_go_in_and_out_and_end_id_ends_them(server, gpt2):
    expected = gpt2.greedy(IDS, 9)
    fields = {"input_ids": [*IDS, 0, 0], "input_lengths": len(IDS), "request_output_len": 9, "runtime_top_k": 1}
    result = server.triton.infer("tiny", tensors(True, **fields))
    assert result.as_numpy("output_ids").tolist() == [[IDS + expected]]
    assert result.as_numpy("sequence_length").tolist() == [[len(IDS) + 9]]
    ended = server.triton.infer("tiny", tensors(True, end_id=expected[3], exclude_input_in_output=True, **fields))
    assert ended.as_numpy("output_ids").tolist() == [[expected[: expected.index(expected[3]) + 1]]]


def test_typed_contents_are_read_and_damaged_raw_contents_are_refused(server):
    infer = service_pb2_grpc.GRPCInferenceServiceStub(server.channel).ModelInfer
    request = service_pb2.ModelInferRequest(model_name="tiny")
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1], contents={"bytes_contents": [PROMPT.encode()]})
    request.inputs.add(name="seed", datatype="UINT64", shape=[1], contents={"uint64_contents": [3]})
    assert texts(triton.InferResult(infer(request))) == completions(server, seed=3, echo=True)
    for raws in (
        [b"\x09\0\0\0a", bytes(8)],
        [b"\1\0\0\0\xff", bytes(8)],
        [bytes(4), bytes(7)],
        [bytes(4)],
        [b"\0"] * 2,
    ):
        request.raw_input_contents[:] = raws
        with pytest.raises(grpc.RpcError) as caught:
            infer(request)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"text_input": ["a", "b"]}, "a request for each prompt"),
        ({"input_ids": [1]}, "either it or input_ids"),
        ({"max_tokens": 500}, "max_tokens"),
        ({"max_tokens": 5, "request_output_len": 6}, "given twice"),
        ({"temprature": 1.0}, "Did you mean 'temperature'"),
        ({"beam_width": 2}, "beam_width"),
        ({"bad_words": "a"}, "bad_words"),
        ({"end_id": 999}, "no token 999"),
        ({"sampling_parameters": "{"}, "sampling_parameters: it is not valid JSON"),
        ({"sampling_parameters": '{"\\ud800": 1}'}, "not an input"),
        ({"stream": True}, "Use ModelStreamInfer"),
        ({"stop": True}, "cancel the call"),
    ],
)
def test_a_bad_request_is_named(server, fields, words):
    with pytest.raises(InferenceServerException, match="INVALID_ARGUMENT") as caught:
        server.triton.infer("tiny", tensors(**{"text_input": "a"} | fields))
    assert words in caught.value.message()


def test_each_request_on_a_stream_gets_one_final_marker_even_if_it_fails(server):
    requests = {
        "long": {"stream": True, "max_tokens": 60},
        "empty": {"stream": True, "max_tokens": 0},
        "wrong": {"max_tokens": 600},
        "plain": {"exclude_input_in_output": True, "max_tokens": 60},
    }
    sent = [
        service_pb2.ModelInferRequest(
            model_name="tiny",
            id=name,
            inputs=[each._get_tensor() for each in inputs],
            raw_input_contents=[each._get_content() for each in inputs],
        )
        for name, fields in requests.items()
        for inputs in [tensors(text_input=PROMPT, seed=1, ignore_eos=True, **fields)]
    ]
    replies = {name: [] for name in requests}
    for reply in service_pb2_grpc.GRPCInferenceServiceStub(server.channel).ModelStreamInfer(iter(sent)):
        replies[reply.infer_response.id].append(reply)
    results = {name: [triton.InferResult(x.infer_response) for x in each] for name, each in replies.items()}
    for each in results.values():
        assert list(map(is_final, each)) == [False] * (len(each) - 1) + [True]
    assert replies["wrong"][0].error_message.startswith("[request id: wrong] max_tokens")
    assert [["".join(texts(result)[0] for result in results[name])] for name in ("long", "plain", "empty")] == [
        *[completions(server, seed=1, ignore_eos=True, max_tokens=60)] * 2,
        [""],
    ]


def test_stop_cancels_one_request_and_closing_the_stream_cancels_the_rest(narrow):
    with narrow.triton_stream() as reply:
        for name, stream in (("kept", False), ("stopped", True)):
            inputs = tensors(text_input="a", stream=stream, return_finish_reason=True, **FOREVER)
            narrow.triton.async_stream_infer("tiny", inputs, request_id=name, enable_empty_final_response=True)
        assert not is_final(reply())
        placeholders = tensors(True, input_ids=[-7], request_output_len=0, stop=True)
        for _ in range(2):
            narrow.triton.async_stream_infer("tiny", placeholders, request_id="stopped")
        while not is_final(last := reply()):
            pass
        assert (last.get_response().id, texts(last, "finish_reason")) == ("stopped", ["cancelled"])
        narrow.triton.async_stream_infer("tiny", tensors(text_input="a", **FOREVER), request_id="late", timeout=1000)
        assert "[request id: late] timeout" in reply().message()
        wait_until(lambda: narrow.metrics()["mtnlg_choices_running"] == 1)
    narrow.wait_until_empty()


def test_a_plain_call_can_be_cancelled(narrow):
    errors = []
    call = narrow.triton.async_infer("tiny", tensors(text_input="a", **FOREVER), lambda **end: errors.append(end))
    wait_until(lambda: narrow.metrics()["mtnlg_choices_running"])
    call.cancel()
    narrow.wait_until_empty()
    assert "CANCELLED" in wait_until(lambda: errors)[0]["error"].status()


def test_generate_over_http(server):
    body = {"id": "7", "text_input": PROMPT, "max_tokens": 9, "bad_words": "", "stop_words": "", "pad_id": 2}
    body["parameters"] = {"seed": 2, "stream": False}
    (text,) = completions(server, max_tokens=9, seed=2, echo=True)
    expected = {"id": "7", "model_name": "tiny", "model_version": "1", "text_output": text}
    assert server.http.post("/v2/models/tiny/versions/1/generate", json=body).json() == expected
    assert list(events(server.http.post("/v2/models/tiny/generate_stream", json=body))) == [expected]
    not_unicode = json.dumps(body | {"id": "\ud800"})
    assert server.http.post("/v2/models/tiny/generate", content=not_unicode).json()["id"] == "\\ud800"


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("tiny/generate", {}, 400, "text_input"),
        ("tiny/generate", {"text_input": "a", "stream": True}, 400, "generate_stream"),
        ("tiny/generate_stream", {"text_input": "a", "parameters": []}, 400, "parameters"),
        ("org/other/generate", {"text_input": "a"}, 404, "'org/other'"),
        ("tiny/infer", {}, 400, "inputs"),
    ],
)
def test_a_bad_request_over_http_gets_tritons_error_body(server, path, body, status, words):
    response = server.http.post(f"/v2/models/{path}", json=body)
    assert (response.status_code, words in response.json()["error"]) == (status, True)
