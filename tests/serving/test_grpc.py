import os
import subprocess
import sys

import grpc
import pytest

import tiny
from mtnlg_serve.v1 import service_pb2 as pb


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
def test_a_mistake_gets_its_status_on_both_calls(server, fields, status, words):
    for call in (server.grpc.Generate, lambda request: list(server.grpc.GenerateStream(request))):
        with pytest.raises(grpc.RpcError) as caught:
            call(pb.GenerateRequest(**fields))
        assert caught.value.code() == status
        assert words in caught.value.details()
