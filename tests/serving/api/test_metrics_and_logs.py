"""Metrics, request ids and the log."""

import json
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mtnlg_serve.v1 import service_pb2 as pb
from support import tiny
from support.servers import wait_until


def logged(server, name):
    (entry,) = wait_until(lambda: [x for x in map(json.loads, server.log().splitlines()) if x.get("id") == name])
    return entry


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_shows_in_the_metrics(server, stream):
    before = server.metrics()
    server.post(prompt=[[1, 2, 3], [4, 5]], n=3, max_tokens=50, ignore_eos=True, stream=stream)
    after = server.metrics()
    expected = {
        'mtnlg_requests_total{protocol="http",route="/v1/completions",status="200"}': 1,
        "mtnlg_prompt_tokens_total": 5,
        "mtnlg_generated_tokens_total": 300,
        "mtnlg_time_to_first_token_seconds_count": 2,
        "mtnlg_time_per_token_seconds_count": 6,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    assert all(after[name] > before[name] for name in after if name.endswith("_seconds_sum"))


def test_a_full_cache_preempts_changes_no_reply_and_empties_again(talker):
    prompts, options = [[token] * 300 for token in range(6)], {"max_tokens": 150, "seed": 1, "ignore_eos": True}
    before = talker.metrics()["mtnlg_preemptions_total"]
    crowded = [choice["text"] for choice in talker.post(prompt=prompts, **options).json()["choices"]]
    assert talker.metrics()["mtnlg_preemptions_total"] > before
    assert crowded == [talker.post(prompt=prompt, **options).json()["choices"][0]["text"] for prompt in prompts]
    talker.wait_until_empty()
    assert talker.metrics()["mtnlg_cache_pages"] == 128


def test_no_label_and_no_log_line_takes_a_clients_text(server):
    secret = "xyzzy"
    server.post(prompt=secret, user=secret)
    server.post(prompt=secret, model=secret)
    server.post(**{secret: 1})
    server.http.get(f"/{secret}?{secret}")
    server.http.get(f"/v1/models/{secret}")
    server.grpc.Generate(pb.GenerateRequest(prompt=secret))
    last = server.http.post(f"/v2/models/{secret}/generate", json={})
    assert logged(server, last.headers["x-request-id"])["route"] == "/v2/models/{name}/generate"
    metrics = server.http.get("/metrics").text
    assert secret not in metrics + server.log()
    assert "mtnlg_requests" in {family.name for family in text_string_to_metric_families(metrics)}


def test_a_plain_request_id_is_kept_and_any_other_is_replaced(server):
    def over_http(name):
        return server.http.post("/v1/choose", json={}, headers={"x-request-id": name}).headers["x-request-id"]

    assert over_http("trace-1") == "trace-1"
    entry = logged(server, "trace-1")
    assert (entry["level"], entry["protocol"], entry["route"], entry["status"]) == ("info", "http", "/v1/choose", "400")
    assert all(over_http(name).isalnum() for name in ('a" b', "a-" * 100))
    _, call = server.grpc.ModelInfo.with_call(pb.ModelInfoRequest(), metadata=[("x-request-id", "trace-2")])
    assert dict(call.trailing_metadata())["x-request-id"] == "trace-2"
    assert logged(server, "trace-2")["status"] == "OK"


def test_a_log_that_nobody_reads_stops_nothing():
    script = """
import logging
from mtnlg_serve.api.transport.logs import json_logs
with json_logs("info"):
    for _ in range(20_000):
        logging.getLogger("mtnlg_serve").info("a line\\n\\x1b[0m")
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, cwd=tiny.ROOT) as process:
        assert process.wait(60) == 0
        assert json.loads(process.stderr.readline())["message"] == "a line\n\x1b[0m"
