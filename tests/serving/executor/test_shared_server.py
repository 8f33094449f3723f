"""Clients share a server of two ranks, whose model folder is gone. The ranks would hang if their steps differed."""

import contextlib
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtnlg_serve.v1 import service_pb2 as pb
from support import tiny
from support.servers import Server, is_resting, wait_until

pytestmark = pytest.mark.slow
CONTEXT = 200_000


@pytest.fixture(scope="module", params=["--tp", "--pp"])
def shared(request, endless, tmp_path_factory):
    folder = shutil.copytree(endless.folder, tmp_path_factory.mktemp("shared") / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    flags = ["--max-sequences", 8, "--step-tokens", 64, "--cache-tokens", CONTEXT]
    with Server(folder, request.param, 2, *flags) as running:
        shutil.rmtree(folder)
        if request.param == "--pp":  # Or another tokenizer is in its place.
            folder.mkdir()
            tiny.bert_tokenizer().save(folder)
        yield running
        assert not running.complaints()


def send(server, path, body):
    """Without waiting for the reply; closing the socket leaves."""
    data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (path, len(data)) + data)
    connection.setblocking(False)
    return connection


def chat(server, **options):
    messages = [{"role": "user", "content": "How many?"}]
    reply = server.http.post("/v1/chat/completions", json={"messages": messages, **options}).raise_for_status()
    return reply.json()["choices"][0]["message"]["content"]


def number_up_to(maximum):
    schema = {"type": "integer", "minimum": 10, "maximum": maximum}
    return {"type": "json_schema", "json_schema": {"name": "number", "schema": schema}}


def test_the_first_constrained_request_needs_no_file(shared):
    assert 10 <= int(chat(shared, response_format=number_up_to(99))) <= 99
    assert shared.grpc.Choose(pb.ChooseRequest(prompt="a", choices=["b", "c"])).probabilities
    assert shared.http.post("/v1/answer", json={"context": "a b c", "question": "d", "extractive": True}).is_success


@pytest.mark.parametrize(
    ("path", "body", "clients"),
    [
        (b"/v1/completions", {"prompt": [7] * 190_000, "max_tokens": 1}, 1),
        (b"/v1/choose", {"prompt": "a b " * 62_500, "choices": [f"c{index}" for index in range(128)]}, 6),
    ],
    ids=["a long prompt", "many choices after long prompts"],
)
def test_short_calls_pass_long_ones_whose_work_ends_with_their_clients(shared, path, body, clients):
    with contextlib.ExitStack() as stack:
        long = [stack.enter_context(send(shared, path, body)) for _ in range(clients)]
        wait_until(lambda: shared.metrics()["mtnlg_choices_running"])
        assert shared.post(prompt="a", max_tokens=2, ignore_eos=True).json()["usage"]["completion_tokens"] == 2
        assert 10 <= int(chat(shared, response_format=number_up_to(50))) <= 50
        for connection in long:
            with pytest.raises(BlockingIOError):  # It has had no answer yet.
                connection.recv(1)
    shared.wait_until_empty()
    wait_until(lambda: is_resting(shared.workers()))


def test_replies_are_the_same_alone_and_among_calls_that_preempt_them(shared):
    def complete(seed):
        options = {"n": [1, 12][seed % 2], "top_p": 0.9, "frequency_penalty": 0.5, "logprobs": 1, "ignore_eos": True}
        return shared.post(prompt=[seed] * [5, 5, 700][seed % 3], seed=seed, **options).json()["choices"]

    def reply(seed):
        return complete(seed) if seed < 6 else chat(shared, seed=seed, response_format=number_up_to(10**seed))

    with shared.stream(prompt="a", n=8, max_tokens=9000, ignore_eos=True), ThreadPoolExecutor(9) as clients:
        wait_until(lambda: shared.metrics()["mtnlg_choices_running"] == 8)
        before = shared.metrics()["mtnlg_preemptions_total"]
        together = list(clients.map(reply, range(9)))
    shared.wait_until_empty()
    assert shared.metrics()["mtnlg_preemptions_total"] > before
    assert together == list(map(reply, range(9)))
