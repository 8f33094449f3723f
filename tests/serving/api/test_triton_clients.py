"""What Triton's own clients send: tritonclient.http, the vLLM back end's sample, and genai-perf."""

import json

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http as web
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support.servers import events, is_final, tensors

PROMPT = "Héllo there"
TEXT = {"name": "text_input", "datatype": "BYTES", "shape": [1]}


@pytest.fixture
def client(server):
    with web.InferenceServerClient(f"127.0.0.1:{server.port}") as opened:
        yield opened


def web_tensors(binary=(), **values):
    inputs = []
    for name, value in values.items():
        array = np.atleast_2d(value)
        array = array.astype({"U": object, "i": np.int32, "f": np.float32}.get(array.dtype.kind, array.dtype))
        given = web.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        inputs.append(given.set_data_from_numpy(array, binary_data=name in binary))
    return inputs


def completion(server, **options):
    return server.post(prompt=PROMPT, **options).json()["choices"][0]["text"]


def test_http_describes_the_model_as_grpc_does(server, client):
    assert client.get_server_metadata() == server.triton.get_server_metadata(as_json=True)
    metadata, expected = client.get_model_metadata("tiny", "1"), server.triton.get_model_metadata("tiny")
    assert service_pb2.ModelMetadataResponse(**metadata) == expected
    config, expected = client.get_model_config("tiny"), server.triton.get_model_config("tiny").config
    assert config["model_transaction_policy"] == {"decoupled": False}  # Or perf_analyzer would not run over HTTP.
    expected.model_transaction_policy.decoupled = False
    assert tritonclient.grpc.model_config_pb2.ModelConfig(**config) == expected
    for call in (client.get_model_metadata, client.get_model_config, client.get_inference_statistics):
        with pytest.raises(InferenceServerException, match=r"404.*not 'other'"):
            call("other")


@pytest.mark.parametrize("binary", [(), ("text_input", "top_p"), ("text_input", "top_p", "seed", "stop_words")])
def test_infer_over_http_gives_what_grpc_does(server, client, binary):
    values = {"text_input": PROMPT, "top_p": 0.9, "seed": 3, "stop_words": ["zz", "qq"]}
    names, parameters = [each.name for each in server.triton.get_model_metadata("tiny").outputs], {"n": 2}
    outputs = list(map(tritonclient.grpc.InferRequestedOutput, names))
    expected = server.triton.infer("tiny", tensors(**values), outputs=outputs, parameters=parameters)
    outputs = [web.InferRequestedOutput(name, binary_data=bool(binary) and name != "logprobs") for name in names]
    result = client.infer("tiny", web_tensors(binary, **values), outputs=outputs, parameters=parameters, request_id="7")
    assert result.get_response()["id"] == "7"
    for name in set(names) - {"logprobs"}:
        found, wanted = result.as_numpy(name), expected.as_numpy(name)
        assert ("data" not in result.get_output(name)) == bool(binary)
        if wanted.dtype == object:
            assert [each if binary else each.encode() for each in found] == wanted.tolist()
        else:
            np.testing.assert_allclose(found, wanted, atol=1e-3)
    assert len(json.loads(result.as_numpy("logprobs")[0])) == result.as_numpy("num_output_tokens")[0]


def test_outputs_are_binary_by_the_clients_default_and_both_transports_count(server, client):
    def count():
        (model,) = client.get_inference_statistics()["model_stats"]
        assert server.triton.get_inference_statistics("tiny").model_stats[0].inference_count == model["inference_count"]
        return model["inference_stats"]["success"]["count"]

    before, inputs = count(), web_tensors(["text_input"], text_input=PROMPT, seed=1)
    assert client.infer("tiny", inputs).as_numpy("text_output") == [completion(server, seed=1, echo=True).encode()]
    server.triton.infer("tiny", tensors(text_input="a"))
    assert count() == before + 2
    with pytest.raises(InferenceServerException, match="uncompressed"):
        client.infer("tiny", inputs, request_compression_algorithm="gzip")


@pytest.mark.parametrize(
    ("body", "binary", "words"),
    [
        ({"inputs": [TEXT]}, b"", "either its data"),
        ({"inputs": [TEXT | {"data": ["a", "b"]}]}, b"", "does not match"),
        ({"inputs": [TEXT | {"data": [5]}]}, b"", "text_input"),
        ({"inputs": [TEXT | {"data": ["\ud800"]}]}, b"", "surrogate"),
        ({"inputs": [TEXT | {"data": ["a"]}], "id": "\ud800"}, b"", "id"),
        ({"inputs": [TEXT | {"parameters": {"binary_data_size": 9}}]}, b"\1\0\0\0a", "sum to 9 bytes, and 5 follow"),
        ({"inputs": [TEXT | {"parameters": {"shared_memory_region": "a"}}]}, b"", "shared_memory_region"),
        ({"inputs": [TEXT | {"data": ["a"]}] * 129}, b"", "at most 128"),
        ({"inputs": [TEXT | {"data": ["a"]}], "parameters": {"stream": True}}, b"", "generate_stream"),
        (
            {"inputs": [{"name": "input_ids", "datatype": "INT8", "shape": [1 << 21], "data": []}]},
            b"",
            "2,097,152 elements",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_infer_says_why(server, body, binary, words):
    text = json.dumps(body).encode()
    headers = {"inference-header-content-length": str(len(text))}
    response = server.http.post("/v2/models/tiny/infer", content=text + binary, headers=headers)
    assert response.status_code == 400
    assert words in response.json()["error"]


@pytest.mark.parametrize("length", ["-1", "3", "x", "9" * 5000], ids=len)
def test_a_wrong_header_length_is_refused(server, length):
    response = server.http.post(
        "/v2/models/tiny/infer", content="{}", headers={"inference-header-content-length": length}
    )
    assert "up to the body's 2" in response.json()["error"]


def test_numbers_and_booleans_may_be_strings_and_texts_stay_texts(server):
    """The sample client sends its options twice: as parameters, and as a tensor."""
    options = {"temperature": "0.1", "top_p": "0.95", "max_tokens": "20", "seed": "4", "ignore_eos": "True"}
    inputs = tensors(text_input=PROMPT, stream=False, sampling_parameters=json.dumps(options))
    expected = completion(server, temperature=0.1, top_p=0.95, max_tokens=20, seed=4, ignore_eos=True, echo=True)
    assert server.triton.infer("tiny", inputs, parameters=options).as_numpy("text_output") == [expected.encode()]
    body = {"text_input": "12", "max_tokens": "0", "stop": "true", "cache_salt": "1"}
    assert server.http.post("/v2/models/tiny/generate", json=body).json()["text_output"] == "12"
    for wrong in ("ten", "1.5", "true", "NaN", "9" * 5000):
        assert "max_tokens" in server.http.post("/v2/models/tiny/generate", json=body | {"max_tokens": wrong}).text


def test_genai_perfs_lists_of_one_and_min_length(server):
    body = {"text_input": [PROMPT], "max_tokens": [9], "stream": True, "seed": 2}
    parts = [each["text_output"] for each in events(server.http.post("/v2/models/tiny/generate_stream", json=body))]
    assert "".join(parts) == completion(server, max_tokens=9, seed=2)
    eager = {"logit_bias": {"5": 100}, "stop_token_ids": [5]}
    for least in (0, 6):
        inputs = tensors(
            text_input="a", min_length=least, return_num_output_tokens=True, sampling_parameters=json.dumps(eager)
        )
        assert server.triton.infer("tiny", inputs).as_numpy("num_output_tokens") == [least + 1]


def test_a_stream_of_more_requests_than_the_server_holds_waits_its_turn(narrow):
    with narrow.triton_stream() as reply:
        for index in range(40):
            inputs = tensors(text_input="a", max_tokens=30, ignore_eos=True)
            narrow.triton.async_stream_infer("tiny", inputs, request_id=str(index))
        results = [reply() for _ in range(40)]
    assert not [each for each in results if isinstance(each, Exception)]
    assert sorted(int(each.get_response().id) for each in results if is_final(each)) == list(range(40))


def test_counts_are_checked_before_tensors_are_read(server):
    stream = service_pb2_grpc.GRPCInferenceServiceStub(server.channel).ModelStreamInfer
    requests = [
        service_pb2.ModelInferRequest(inputs=[{"name": "stop", "datatype": "BOOL"}] * 5000),
        service_pb2.ModelInferRequest(outputs=[{"name": "text_output"}] * 5000),
        service_pb2.ModelInferRequest(id="a" * 100_000),
    ]
    replies = list(stream(iter(requests)))
    for reply, words in zip(replies, ("inputs: a request has at most", "outputs: a request", "id: "), strict=True):
        assert words in reply.error_message
        assert reply.ByteSize() < 4000
