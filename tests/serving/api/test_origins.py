"""Which hosts and origins a server with no key answers."""

import httpx
import pytest

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.transport.origins import SitePolicy
from mtnlg_serve.errors import Forbidden
from support.servers import Server

BODY = '{"prompt": "a", "max_tokens": 1}'
JSON = {"content-type": "application/json"}
APP = "http://localhost:3000"


def post(server, **headers):
    return server.http.post("/v1/completions", content=BODY, headers={"content-type": "text/plain", **headers})


def preflight(server, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "content-type,x-stainless-os"}
    asked["access-control-request-private-network"] = "true"
    return server.http.options("/v1/completions", headers={"origin": origin, **asked})


def is_admitted(headers, is_exposed=False, is_http_1_0=False, has_tls=False):
    try:
        SitePolicy([], [], "0.0.0.0").check(headers, is_http_1_0, 8000, is_exposed, has_tls)
    except Forbidden:
        return False
    return True


def test_the_default_server_refuses_other_sites_and_serves_its_own_page(server):
    assert post(server, origin=server.url).status_code == 200
    for refused, flag in (
        (post(server, origin="http://other.example"), "--allow-origin"),
        (post(server, origin="null"), "--allow-origin"),
        (post(server, origin=APP, **JSON), "--allow-origin"),
        (preflight(server, APP), "--allow-origin"),
        (post(server, host="other.example"), "--allow-host"),
        (server.http.get("/v1/models", headers={"host": f"other.example:{server.port}"}), "--allow-host"),
    ):
        assert refused.status_code == 403
        assert flag in refused.json()["error"]["message"]
        assert "access-control-allow-origin" not in refused.headers


@pytest.mark.slow
def test_named_origins_and_hosts_are_admitted(gpt2):
    with Server(gpt2.folder, "--allow-origin", f"{APP}/", "--allow-host", "*.example.com") as server:
        allowed = preflight(server, APP)
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, APP)
        assert allowed.headers["access-control-allow-private-network"] == "true"
        assert "x-stainless-os" in allowed.headers["access-control-allow-headers"]
        for reply in (post(server, origin=APP), httpx.post(f"{server.url}/v1/completions", headers={"origin": APP})):
            assert reply.headers["access-control-allow-origin"] == APP  # So a page can read an error too.
        assert post(server, host="LLM.example.com:8000").status_code == 200
        assert post(server, host="llm.example.com.other.example").status_code == 403
        assert preflight(server, "http://localhost:3001").status_code == 403


@pytest.mark.parametrize("host", ["localhost:9000", "10.0.0.7:8000", "[::1]:8000", "llm:8000", "host.docker.internal"])
def test_tunnels_addresses_and_containers_work_with_the_page(host):
    assert is_admitted({"host": host})
    assert is_admitted({"host": host, "origin": f"http://{host}"})
    assert not is_admitted({"host": host, "origin": "http://other.example"})


def test_a_server_that_listens_beyond_loopback_answers_programs_under_any_name():
    for host in ("llm.default:8000", "gpu1.example.com:8000"):
        assert is_admitted({"host": host}, is_exposed=True)
        assert not is_admitted({"host": host})


@pytest.mark.parametrize(
    ("headers", "is_http_1_0"),
    [
        ({"host": "llm.example.com"}, True),
        ({"host": "llm.example.com", "x-forwarded-for": "10.0.0.7"}, False),
        ({"host": "llm.example.com", "origin": "https://llm.example.com"}, False),
        ({"host": "llm.example.com", "origin": "http://llm.example.com:81", "x-real-ip": "10.0.0.7", **JSON}, False),
        ({"host": "127.0.0.1:8000", "origin": "http://llm.example.com", **JSON}, True),
        ({"host": "127.0.0.1:8000", "origin": "https://llm.example.com", "sec-fetch-site": "same-origin"}, False),
        ({"host": "127.0.0.1:8000", "origin": "http://llm.example.com", "x-requested-with": "mtnlg"}, False),
    ],
)
def test_reverse_proxies_work(headers, is_http_1_0):
    assert is_admitted(headers, is_http_1_0=is_http_1_0)


def test_a_proxy_does_not_open_the_server_to_other_sites():
    assert not is_admitted({"host": "llm.example.com", "origin": "https://other.example", "via": "1.1 proxy"})


@pytest.mark.parametrize("is_exposed", [False, True])
def test_a_page_that_rebinds_its_name_is_refused_whatever_it_adds(is_exposed):
    page = {"host": "other.example:8000", "origin": "http://other.example:8000", **JSON}
    assert not is_admitted(page, is_exposed)
    assert not is_admitted(page | {"x-forwarded-for": "10.0.0.7", "x-requested-with": "mtnlg"}, is_exposed)


def test_a_value_that_could_never_match_is_refused_at_the_start():
    with pytest.raises(MtnlgError, match="not an origin"):
        SitePolicy(["localhost:3000"], [], "127.0.0.1")
    with pytest.raises(MtnlgError, match="not a host name"):
        SitePolicy([], ["http://llm.example.com"], "127.0.0.1")
