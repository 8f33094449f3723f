"""The API key and TLS, on both protocols."""

import os

import grpc
import httpx
import openai
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.utils import InferenceServerException

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.transport.auth import AuthConfig
from mtnlg_serve.errors import Unauthorized
from mtnlg_serve.v1 import service_pb2 as pb
from mtnlg_serve.v1.service_pb2_grpc import LanguageModelStub
from support.servers import Server, is_final, make_certificate, tensors

KEY = "sk-for-this-test"
RIGHT = {"authorization": f"Bearer {KEY}"}
WRONG = [{}, {"authorization": f"Bearer {KEY}x"}, {"authorization": f"Basic {KEY}"}, {"authorization": "Bearer"}]


@pytest.fixture(scope="module")
def guarded(gpt2, tmp_path_factory):
    cert, key = make_certificate(tmp_path_factory.mktemp("tls"))
    flags = ["--tp", 2, "--tls-cert", cert, "--tls-key", key, "--log-level", "debug"]
    with Server(gpt2.folder, *flags, cert=cert, env=os.environ | {"MTNLG_API_KEY": KEY}) as running:
        yield running
        running.process.terminate()
        assert (running.process.wait(30), running.complaints()) == (0, [])
        assert KEY not in running.log()


def test_the_key_opens_every_protocol(guarded):
    assert guarded.openai.with_options(api_key=KEY).models.retrieve("tiny").id == "tiny"
    assert guarded.grpc.Generate(pb.GenerateRequest(prompt="a"), metadata=[*RIGHT.items()]).choices
    with guarded.triton_stream(headers=RIGHT) as reply:
        guarded.triton.async_stream_infer("tiny", tensors(text_input="a"))
        assert is_final(reply())


def test_only_health_and_the_page_are_open_over_http(guarded):
    document, answered = guarded.http.get("/openapi.json", headers=RIGHT).json(), set()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            statuses = {guarded.http.request(method, path.format(name="tiny"), headers=x).status_code for x in WRONG}
            assert statuses == {401 if "security" in operation else 200}, path
            answered |= {path} if 200 in statuses else set()
    assert answered == {"/health", "/v2/health/live", "/v2/health/ready", "/v2/models/{name}/ready"}
    assert guarded.http.get("/").status_code == 200
    with pytest.raises(openai.AuthenticationError, match="Bearer KEY"):
        guarded.openai.models.list()


def test_only_health_is_open_over_grpc(guarded):
    for method in pb.DESCRIPTOR.services_by_name["LanguageModel"].methods:
        for headers in WRONG:
            with pytest.raises(grpc.RpcError) as caught:
                list(
                    guarded.channel.unary_stream(f"/mtnlg.v1.LanguageModel/{method.name}")(
                        b"", metadata=[*headers.items()]
                    )
                )
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        ProtoReflectionDescriptorDatabase(guarded.channel).get_services()
    with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
        guarded.triton.infer("tiny", tensors(text_input="a"))
    with guarded.triton_stream() as reply:
        assert "UNAUTHENTICATED" in reply().status()
    assert guarded.health.Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
    assert guarded.triton.is_server_ready()


def test_neither_protocol_answers_without_tls(guarded):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{guarded.port}/health", trust_env=False)
    plain = grpc.insecure_channel(guarded.grpc_address, [("grpc.enable_http_proxy", 0)])
    with plain, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        LanguageModelStub(plain).ModelInfo(pb.ModelInfoRequest(), metadata=[*RIGHT.items()])


def test_the_flag_overrides_the_variable_which_may_not_be_empty(monkeypatch):
    monkeypatch.setenv("MTNLG_API_KEY", "other")
    access = AuthConfig(KEY, None, None)
    access.check({"authorization": f"bearer {KEY}"})
    access.check({"authorization": "Bearer other", "x-api-key": KEY})
    for header in ("Bearer other", "Bearer \xe9", KEY):
        with pytest.raises(Unauthorized):
            access.check({"authorization": header, "x-api-key": "other"})
    monkeypatch.setenv("MTNLG_API_KEY", "")
    with pytest.raises(MtnlgError, match="MTNLG_API_KEY is empty"):
        AuthConfig(None, None, None)


def test_an_encrypted_key_is_refused_without_a_prompt(tmp_path):
    with pytest.raises(MtnlgError, match="without a passphrase"):
        AuthConfig(None, *make_certificate(tmp_path, ("-passout", "pass:secret")))
