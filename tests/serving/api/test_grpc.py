import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.json_format import MessageToDict
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from mtnlg_serve.api import grpc_servicer
from mtnlg_serve.api.grpc_health import Health
from mtnlg_serve.api.transport.grpc_handler import service_handler
from mtnlg_serve.api.triton import grpc as triton
from mtnlg_serve.v1 import service_pb2 as pb
from support import tiny


def test_the_committed_stubs_match_the_protos(tmp_path):
    subprocess.run(
        [tiny.ROOT / "protos/generate.sh", tmp_path], env=os.environ | {"PYTHON": sys.executable}, check=True
    )
    fresh, committed = (
        {path.relative_to(root): path.read_text() for path in root.rglob("*_pb2*.py*") if path.suffix != ".pyc"}
        for root in (tmp_path, tiny.ROOT / "serving")
    )
    assert fresh == committed, "run protos/generate.sh"


def test_generate_gives_transformers_tokens_and_logprobs(server, gpt2):
    prompt = tiny.tokenizer().encode("Héllo")
    sampling = pb.Sampling(temperature=0, max_tokens=9, logprobs=True, prompt_logprobs=True, top_logprobs=2)
    reply = server.grpc.Generate(pb.GenerateRequest(model="tiny", prompt="Héllo", sampling=sampling))
    (choice,) = reply.choices
    assert (list(choice.token_ids), choice.finish_reason) == (gpt2.greedy(prompt, 9), pb.FINISH_REASON_LENGTH)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 9)
    first, *rest = [*choice.prompt_logprobs, *choice.logprobs]
    assert not first.HasField("logprob")
    assert [entry.logprob for entry in rest] == pytest.approx(gpt2.scores([*prompt, *choice.token_ids]), abs=1e-4)
    assert all(len(entry.top_logprobs) == 2 for entry in rest)
    assert b"".join(entry.token for entry in choice.prompt_logprobs) == "Héllo".encode()


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_equals_the_plain_reply_and_http(server, seed):
    options = {"seed": seed, "n": 3, "max_tokens": 60, "top_p": 0.9, "stop": ["re"], "logit_bias": {9: 2.0}}
    sampling = pb.Sampling(logprobs=True, prompt_logprobs=True, **options)
    request = pb.GenerateRequest(prompt_token_ids=pb.TokenIds(ids=[4, 5, 6]), sampling=sampling)
    plain, parts = server.grpc.Generate(request), list(server.grpc.GenerateStream(request))
    choices = [pb.Choice() for _ in range(3)]
    for part in (choice for response in parts for choice in response.choices):
        whole = choices[part.index]
        assert not whole.finish_reason
        text = whole.text + part.text
        whole.MergeFrom(part)
        whole.text = text
    assert choices == list(plain.choices)
    assert [response.usage for response in parts if response.HasField("usage")] == [plain.usage]
    over_http = server.post(prompt=[4, 5, 6], **options).json()["choices"]
    assert [choice["text"] for choice in over_http] == [choice.text for choice in choices]


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({}, grpc.StatusCode.INVALID_ARGUMENT, "prompt"),
        ({"prompt": "a", "sampling": {"n": 0}}, grpc.StatusCode.INVALID_ARGUMENT, "n:"),
        ({"prompt": "a", "sampling": {"logit_bias": {60000: 1}}}, grpc.StatusCode.INVALID_ARGUMENT, "logit_bias"),
        ({"prompt": "a", "model": "other\r\n"}, grpc.StatusCode.NOT_FOUND, r"'other\r\n'"),
    ],
)
def test_a_bad_request_gets_its_status_on_both_calls(server, fields, status, words):
    for call in (server.grpc.Generate, lambda request: list(server.grpc.GenerateStream(request))):
        with pytest.raises(grpc.RpcError) as caught:
            call(pb.GenerateRequest(**fields))
        assert caught.value.code() == status
        assert words in caught.value.details()


LONG = pb.GenerateRequest(prompt="a" * 5000).SerializeToString()


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b"\xff\xff", grpc.StatusCode.INVALID_ARGUMENT, "not a valid GenerateRequest"),
        (b"\x12\x01a\x22\x03\x98\x06\x01", grpc.StatusCode.INVALID_ARGUMENT, "does not know"),  # Sampling's field 99.
        (LONG + b"\x22\x03\x98\x06\x01", grpc.StatusCode.INVALID_ARGUMENT, "does not know"),
        (LONG + b"\x20\x01", grpc.StatusCode.INVALID_ARGUMENT, "does not know"),  # Sampling, as a number.
        (pb.GenerateRequest(prompt="a" * (17 << 20)).SerializeToString(), grpc.StatusCode.RESOURCE_EXHAUSTED, "larger"),
    ],
    ids=["damaged", "newer", "long and newer", "long and retyped", "large"],
)
def test_a_message_that_cannot_be_honoured_is_refused(server, data, status, words):
    with pytest.raises(grpc.RpcError) as caught:
        server.channel.unary_unary("/mtnlg.v1.LanguageModel/Generate")(data)
    assert (caught.value.code(), words in caught.value.details()) == (status, True)


def test_no_id_beyond_the_vocabulary_is_sampled_or_listed(server):
    sampling = pb.Sampling(temperature=2, max_tokens=64, n=16, ignore_eos=True, logprobs=True, top_logprobs=20)
    choices = server.grpc.Generate(pb.GenerateRequest(prompt="a", sampling=sampling)).choices
    entries = [entry for choice in choices for entry in choice.logprobs]
    assert len(entries) == 1024
    assert max(each.token_id for entry in entries for each in (entry, *entry.top_logprobs)) <= 300


def test_model_info(server, talker):
    info = server.grpc.ModelInfo(pb.ModelInfoRequest())
    assert (info.name, info.context, info.vocab_size, info.has_chat_template) == ("tiny", 80, 301, False)
    assert info.backend in server.banner
    assert talker.grpc.ModelInfo(pb.ModelInfoRequest(model="tiny")).has_chat_template


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("Answer", {"context": "Zoë sat in the café.", "question": "Who?", "extractive": True, "max_tokens": 9}),
        ("Choose", {"prompt": "", "choices": ["a", "bcd"], "normalize": "characters"}),
        ("Choose", {"prompt": "A", "choices": ["a", "b"], "examples": [{"prompt": "B", "answer": "b"}]}),
        ("Reason", {"question": "Why?", "choices": ["a", "b"], "samples": 3, "seed": 0, "max_tokens": 9}),
        ("Summarize", {"text": tiny.TEXT[:3000], "max_tokens": 9}),
    ],
)
def test_a_task_gives_the_reply_that_it_gives_over_http(talker, method, fields):
    reply = getattr(talker.grpc, method)(getattr(pb, f"{method}Request")(**fields))
    over_http = talker.http.post(f"/v1/{method.lower()}", json=fields).json()
    assert MessageToDict(reply, always_print_fields_with_no_presence=True) == over_http
    with pytest.raises(grpc.RpcError, match="Field required") as caught:
        getattr(talker.grpc, method)(getattr(pb, f"{method}Request")())
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_chat_calls_a_tool_and_takes_its_result(talker):
    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [pb.Tool(name=name, parameters=json.dumps(parameters | {"additionalProperties": False})) for name in "ab"]
    request = pb.ChatRequest(messages=[{"role": "user", "content": "Go"}], tools=tools, tool_name="b")
    request.sampling.seed = 1
    (choice,) = talker.grpc.Chat(request).choices
    (call,) = choice.tool_calls
    assert (call.name, choice.finish_reason) == ("b", pb.FINISH_REASON_TOOL_CALLS)
    assert isinstance(json.loads(call.arguments)["on"], bool)
    parts = [part for response in talker.grpc.ChatStream(request) for part in response.choices[0].tool_calls]
    assert (parts[0].name, "".join(part.arguments for part in parts)) == ("b", call.arguments)
    first = talker.grpc.Chat(request).usage.prompt_tokens
    request.messages.add(role="assistant", tool_calls=[call])
    request.messages.add(role="tool", tool_call_id=call.id, content="done")
    assert talker.grpc.Chat(request).usage.prompt_tokens > first


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"json_schema": "{"}, "json_schema: it is not valid JSON"),
        ({"tool_choice": "some"}, "tool_choice"),
        ({"sampling": {"prompt_logprobs": True}}, "prompt_logprobs"),
    ],
)
def test_a_bad_request_in_a_chat_is_named(talker, fields, words):
    with pytest.raises(grpc.RpcError) as caught:
        talker.grpc.Chat(pb.ChatRequest(**{"messages": [{"role": "user"}]} | fields))
    assert (caught.value.code(), words in caught.value.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)


def test_the_standard_health_service(server):
    for name in ("", "mtnlg.v1.LanguageModel", "inference.GRPCInferenceService"):
        assert server.health.Check(HealthCheckRequest(service=name)).status == HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError) as caught:
        server.health.Check(HealthCheckRequest(service="other"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_method_that_a_newer_library_adds_is_left_unimplemented():
    file = FileDescriptorProto.FromString(HealthCheckRequest.DESCRIPTOR.file.serialized_pb)
    check = file.service[0].method[0]
    file.service[0].method.add(name="Newer", input_type=check.input_type, output_type=check.output_type)
    newer = DescriptorPool().AddSerializedFile(file.SerializeToString()).services_by_name["Health"]
    handler = service_handler(newer, Health(None, []), None, None, None)
    known, added = (handler.service(SimpleNamespace(method=f"/{newer.full_name}/{x}")) for x in ("Check", "Newer"))
    assert known.stream_unary and added is None


def test_every_method_of_our_own_protos_is_implemented():
    for module, servicer in ((grpc_servicer, grpc_servicer.LanguageModel), (triton, triton.Triton)):
        assert [name for name in module.DESCRIPTOR.methods_by_name if not hasattr(servicer, name)] == []


def test_reflection_describes_every_service(server):
    database = ProtoReflectionDescriptorDatabase(server.channel)
    pool = DescriptorPool(database)
    methods = {method.name for name in database.get_services() for method in pool.FindServiceByName(name).methods}
    assert methods > {"ChatStream", "ModelStreamInfer", "Watch", "ServerReflectionInfo"}


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_calls_the_model_with_no_proto_file(server):
    body = json.dumps({"prompt": "The", "sampling": {"temperature": 0}})
    command = ["grpcurl", "-plaintext", "-d", body, server.grpc_address, "mtnlg.v1.LanguageModel/Generate"]
    reply = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert reply["choices"][0]["text"] == server.post(prompt="The", temperature=0).json()["choices"][0]["text"]
