"""A call's cost follows its work, and a large call holds up no small one."""

import asyncio
import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtnlg_serve.api.transport import body_limits
from mtnlg_serve.api.transport.body_limits import count_json, count_protobuf
from mtnlg_serve.api.transport.budget import Budget, Call, Share
from mtnlg_serve.api.transport.http_json import serialize, serialize_in_pieces
from mtnlg_serve.api.transport.offload import has_work, in_thread
from mtnlg_serve.errors import Overloaded
from mtnlg_serve.frontend.cancellation import check_cancelled
from mtnlg_serve.tasks.bulk import LikelihoodsReply
from mtnlg_serve.tasks.tokenize import TokenizeReply
from mtnlg_serve.v1 import service_pb2 as pb
from support import tiny
from support.servers import FOREVER, Server, events, is_resting, wait_until

pytestmark = pytest.mark.slow

MB = 1 << 20
VOCABULARY = 8000
TEXT = st.text('a"\\[{,', max_size=6)
JSON = st.recursive(
    st.integers() | st.none() | st.booleans() | TEXT,
    lambda each: st.lists(each, max_size=3) | st.dictionaries(TEXT, each),
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    tiny.save_hf_model(folder, "llama", max_position_embeddings=200_000, vocab_size=VOCABULARY)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    with Server(folder) as running:
        running.post(prompt="a").raise_for_status()
        before = peak_memory(running)
        yield running
        assert peak_memory(running) - before < 300 * MB
        assert not running.complaints()


def peak_memory(server):
    with open(f"/proc/{server.process.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def cpu_seconds(server):
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def beside(server, heavy):
    """What `heavy` returns. The front end's CPU time, unlike the clock, shows a stall on a loaded machine too."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(heavy)
        while not future.done():
            before = cpu_seconds(server)
            assert server.http.get("/health").status_code == 200
            assert cpu_seconds(server) - before < 0.5
            assert server.post(prompt="a", max_tokens=1).status_code == 200
            time.sleep(0.05)
        return future.result()


def send(server, path, body):
    """Without waiting for the reply; closing the socket leaves."""
    data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (path, len(data)) + data)
    return connection


def census(value):
    """Its strings, nulls and booleans, and its containers."""
    children = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    own = isinstance(value, str | bool | None), isinstance(value, list | dict)
    return tuple(map(sum, zip(own, *map(census, children), strict=True)))


@settings(max_examples=200)
@given(JSON, st.integers(1, 9))
def test_raw_json_is_counted_exactly_wherever_its_pieces_end(value, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body_limits, "_PIECE", piece)
        counts = count_json(json.dumps(value).encode())
    assert (counts.strings, counts.containers) == census(value)


@pytest.mark.parametrize("piece", [3, 7, 50])
def test_a_text_is_measured_across_pieces(piece, monkeypatch):
    monkeypatch.setattr(body_limits, "_PIECE", piece)
    assert count_json(json.dumps({"a" * 60: [1] * 90, "b": "c" * 100, "d": "e" * 70}).encode()).longest_text == 100


def test_protobuf_is_counted_through_nested_and_packed_fields():
    request = pb.GenerateRequest(prompt_token_ids={"ids": [1, 300, 70_000] * 100}, sampling={"stop": ["a", "b"]})
    counts = count_protobuf(request.DESCRIPTOR, request.SerializeToString())
    assert (counts.values, counts.strings, counts.containers) == (305, 2, 2)


@pytest.mark.parametrize("count", [0, 1, 2, 700])
def test_a_reply_in_pieces_is_the_same_json(count):
    reply = LikelihoodsReply(logprobs=[[-0.5 * index] for index in range(count)], greedy=[[True]])
    assert json.loads(b"".join(serialize_in_pieces(reply))) == json.loads(serialize(reply))


@pytest.mark.parametrize("lengths", [[150_000], [0, 65_537, 3]])
def test_one_long_list_of_ids_is_cut_too(lengths):
    reply = TokenizeReply(token_ids=[list(range(length)) for length in lengths], start_id=None)
    pieces = serialize_in_pieces(reply)
    assert json.loads(b"".join(pieces)) == reply.model_dump()
    assert max(piece.count(b",") for piece in pieces) <= 65_536


def test_large_calls_wait_for_memory_and_leave_some_for_smaller_ones():
    async def run():
        budget = Budget(160 * MB)
        first, second, small = Share(budget), Share(budget), Share(budget)
        first.grow(100 * MB)
        with pytest.raises(Overloaded):
            second.grow(55 * MB)
        waiting = asyncio.create_task(second.reach(55 * MB))
        await small.reach(10 * MB)
        await asyncio.sleep(0.05)
        assert not waiting.done()
        # Now each wants what the other has, and one must go first.
        first.shrink(30 * MB)
        await waiting
        both = [asyncio.create_task(share.reach(110 * MB)) for share in (first, second)]
        await both[0]
        first.shrink(first.size)
        await both[1]
        assert budget.used == 120 * MB

    asyncio.run(asyncio.wait_for(run(), 30))


def test_heavy_work_leaves_the_small_calls_their_threads_and_ends_with_its_client():
    started = threading.Semaphore(0)

    def endless():
        started.release()
        while True:
            check_cancelled()
            time.sleep(0.001)

    async def call(work, size):
        with Call():
            return await in_thread(work, size)

    async def run():
        heavy = [asyncio.create_task(call(endless, 100 * MB)) for _ in range(50)]
        await asyncio.to_thread(started.acquire)
        assert await asyncio.gather(call(lambda: 1, 100), call(lambda: 2, MB)) == [1, 2]
        for task in reversed(heavy):
            task.cancel()

    asyncio.run(asyncio.wait_for(run(), 30))
    wait_until(lambda: not has_work())
    assert not started.acquire(blocking=False)


@pytest.mark.parametrize(
    ("what", "items"),
    [("lists and objects", "{}," * 1_000_000), ("strings", '"",' * 700_000), ("values", "0," * 3 * MB)],
    ids=["objects", "strings", "values"],
)
def test_every_route_refuses_too_many_items_before_it_builds_them(shared, what, items):
    body = f'{{"messages": [{{"role": "user", "content": [{items}0]}}]}}'
    paths = [path for path, methods in shared.http.get("/openapi.json").json()["paths"].items() if "post" in methods]
    assert len(paths) >= 9
    for path in paths:
        reply = shared.http.post(path.format(name="tiny"), content=body)
        assert (reply.status_code, what in reply.text) == (413, True), path


def test_texts_that_become_one_prompt_share_its_limit(shared):
    texts = ["🙂" + "a " * 1_500_000] * 2  # Python gives every character of these four bytes.
    messages = [{"role": "user", "content": text} for text in texts]
    for path, body, words in (
        ("chat/completions", {"messages": messages}, "of text in all"),
        ("messages/count_tokens", {"messages": messages}, "of text in all"),
        ("completions", {"prompt": "".join(texts)}, "in one text"),
        ("completions", {"prompt": texts}, "context_length_exceeded"),
    ):
        assert words in shared.http.post(f"/v1/{path}", json=body).text
    with pytest.raises(grpc.RpcError, match="of text in all"):
        shared.grpc.Chat(pb.ChatRequest(messages=messages))


def test_grpc_refuses_millions_of_empty_messages(shared):
    empty = pb.ChatRequest(messages=[{}]).SerializeToString()
    call = shared.channel.unary_unary("/mtnlg.v1.LanguageModel/Chat")
    with pytest.raises(grpc.RpcError, match="lists and objects") as refused:
        beside(shared, lambda: call(empty * 8_000_000))
    assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    "method",
    ["mtnlg.v1.LanguageModel/ModelInfo", "grpc.health.v1.Health/Check", "inference.GRPCInferenceService/ModelReady"],
)
def test_a_method_that_takes_no_prompt_takes_no_large_message(shared, method):
    with pytest.raises(grpc.RpcError, match="larger than 16 KiB"):
        shared.channel.unary_unary(f"/{method}")(pb.ModelInfoRequest(model="a" * 20_000).SerializeToString())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [1] * 2_000_000}),
        ("/v1/chat/completions", {"messages": [{}] * 99_000}),
        ("/v1/completions", {"prompt": "a", "logit_bias": dict.fromkeys(range(140_000), "x")}),
        ("/v2/models/tiny/generate", {"input_ids": [0.5] * 2_000_000}),
        ("/v1/tokenize", {"texts": ["a b c d " * 2_000_000]}),
    ],
    ids=["numbers", "objects", "bias", "ids", "text"],
)
def test_a_body_just_within_the_limits_holds_up_nobody(shared, path, body):
    data = json.dumps(body)
    assert beside(shared, lambda: shared.http.post(path, content=data)).status_code in (400, 413)


def test_a_full_logit_bias_is_not_multiplied_by_the_prompts(shared):
    bias = dict.fromkeys(range(VOCABULARY), -1.0) | {7: 100.0}
    reply = beside(shared, lambda: shared.post(prompt=["a"] * 128, max_tokens=1, logit_bias=bias))
    assert len({choice["text"] for choice in reply.json()["choices"]}) == 1


def test_an_echo_is_served_beside_others_or_refused_at_once(shared):
    body = {"prompt": [5] * 500, "echo": True, "logprobs": 20, "max_tokens": 1}
    assert "400,000 logprobs" in shared.post(**body, n=128).json()["error"]["message"]
    choices = beside(shared, lambda: shared.post(**body, n=36)).json()["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [501] * 36


def test_a_reply_that_outgrows_its_limit_ends(shared):
    body = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20, "temperature": 0}
    assert "Stream it" in shared.post(**body).json()["error"]["message"]
    shared.wait_until_empty()


def test_a_paused_stream_is_caught_up_in_small_events(shared):
    body = {"messages": [{"role": "user", "content": "a"}], "n": 32, "max_tokens": 150, "temperature": 0}
    body |= {"ignore_eos": True, "logprobs": True, "top_logprobs": 20, "stream": True}
    before = shared.metrics()["mtnlg_generated_tokens_total"]
    with shared.http.stream("POST", "/v1/chat/completions", json=body) as stream:
        wait_until(lambda: shared.metrics()["mtnlg_generated_tokens_total"] == before + 4800, 120)
        sizes = beside(shared, lambda: [len(x["choices"][0]["logprobs"]["content"]) for x in events(stream)])
    assert sum(sizes) == 4800
    assert 1 < max(sizes) < 20


def test_one_large_call_does_not_fill_the_queue_for_small_ones(narrow):
    with narrow.stream(prompt="a", n=6, **FOREVER) as large:
        assert narrow.post(prompt="a", n=6).status_code == 429
        with narrow.stream(prompt="a") as small:
            assert (large.status_code, small.status_code) == (200, 200)
    narrow.wait_until_empty()


def test_small_calls_go_on_beside_65_536_choices(shared):
    questions = [{"context": [1 + index], "choices": [[token] for token in range(128)]} for index in range(512)]
    with send(shared, b"/v1/likelihoods", {"questions": questions}):
        wait_until(lambda: shared.metrics()["mtnlg_choices_running"] + shared.metrics()["mtnlg_choices_waiting"])
        assert {shared.post(prompt="a", max_tokens=1).status_code for _ in range(10)} == {200}
    shared.wait_until_empty()


def test_work_ends_when_its_clients_leave_and_at_sigterm(endless):
    body = {"texts": ["a b c d " * 100] * 2000}
    with Server(endless.folder) as server:
        before = cpu_seconds(server)
        server.http.post("/v1/tokenize", json=body).raise_for_status()
        one = cpu_seconds(server) - before
        for connection in [send(server, b"/v1/tokenize", body) for _ in range(8)]:
            connection.close()
        wait_until(lambda: is_resting([psutil.Process(server.process.pid)]))
        assert cpu_seconds(server) - before < 4 * one
        choose = {"prompt": "a b " * 40_000, "choices": [f"c{index}" for index in range(128)]}
        for _ in range(6):
            server.enter_context(send(server, b"/v1/choose", choose))
        assert server.post(prompt="a", max_tokens=1).status_code == 200
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(40) == 0
        assert not server.complaints()


def test_a_prompt_beyond_the_context_has_the_code_on_which_clients_trim(talker):
    for path, body in (
        ("completions", {"prompt": [1] * 2000}),
        ("completions", {"prompt": [1] * 1000, "max_tokens": 100}),
        ("chat/completions", {"messages": [{"role": "user", "content": "a b " * 2000}]}),
    ):
        reply = talker.http.post(f"/v1/{path}", json=body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_the_largest_requests_of_real_users_are_admitted(shared):
    def tool(number):
        kinds = [{"type": "string"}, {"type": "integer"}, {"enum": ["low", "high"]}, {"type": "array", "items": {}}]
        fields = {f"field_{number}_{n}": kinds[n % 4] for n in range(8)}
        parameters = {"type": "object", "properties": fields, "required": list(fields)[:2]}
        return {"type": "function", "function": {"name": f"tool_{number}", "parameters": parameters}}

    def turn(number):
        call = {"id": f"c{number}", "type": "function", "function": {"name": "tool_0", "arguments": "{}"}}
        return {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "a"}

    question = {"role": "user", "content": "a"}
    tools = list(map(tool, range(128)))
    for path, body in (
        ("completions", {"prompt": [5] * 131_072}),
        ("chat/completions", {"messages": [question], "tools": tools}),
        ("chat/completions", {"messages": [question, *(each for number in range(1000) for each in turn(number))]}),
    ):
        with shared.http.stream("POST", f"/v1/{path}", json=body | {"max_tokens": 1, "stream": True}) as reply:
            assert reply.status_code == 200, reply.read()
    shared.wait_until_empty()
