"""A stand-in for the Hugging Face hub on loopback, for the real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

NAME = "owner/tiny"


class Hub(ThreadingHTTPServer):
    """It holds the one model NAME. A `mirror` has no listing API, and its 404s say nothing."""

    def __init__(self, mirror):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.mirror, self.url = mirror, f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.requests, self.forbidden = {}, {}, [], ()
        self.answering = threading.Event()
        self.answering.set()

    def push(self, folder, ref="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        self.refs[ref] = commit
        return commit

    def stop(self):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        hub.answering.wait()
        match = re.match(rf"(?:/api/models/{NAME}/revision|/{NAME}/resolve)/([^/?]+)/?([^?]*)", self.path)
        revision, file = map(unquote, match.groups()) if match else ("?", "")
        commit = hub.refs.get(revision) or next((x for x in hub.commits if x.startswith(revision)), None)
        status, headers, body = 404, {}, b""
        if file in hub.forbidden:
            status = 403
        elif commit and file in hub.commits[commit]:
            status, body = 200, hub.commits[commit][file]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        elif commit and not hub.mirror and self.path.startswith("/api"):
            files = [{"rfilename": x} for x in hub.commits[commit]]
            status, body = 200, json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode()
        elif commit and not hub.mirror:
            headers = {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def running(monkeypatch, cache, mirror=False):
    """Points this process's client, and those of its children, at a new hub and an empty cache."""
    from huggingface_hub import constants

    hub = Hub(mirror)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    try:
        yield hub
    finally:
        hub.stop()
