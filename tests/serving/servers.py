"""Starts real servers for tests."""

import collections
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time

import grpc
import httpx
import openai
import psutil

from mtnlg_serve.v1 import service_pb2_grpc

COMMAND = [sys.executable, "-m", "mtnlg_serve"]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def events(response):
    """The JSON events of a streamed reply."""
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


class Server(contextlib.ExitStack):
    def __init__(self, model, *flags, port=0, wait=True):
        super().__init__()
        self._log = self.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [*COMMAND, str(model), "--name", "tiny", "--port", str(port), "--grpc-port", "0", *map(str, flags)]
        self.process = self.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._log, text=True)
        )
        self.callback(self.process.kill)
        if not wait:
            return
        self.banner = self.process.stdout.readline()
        found = re.search(r"(http://\S+:(\d+)) and grpc://(\S+)", self.banner)
        assert found, self.log()
        self.url, self.port = found[1], int(found[2])
        self.http = self.enter_context(httpx.Client(base_url=self.url, timeout=120, trust_env=False))
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = self.enter_context(
            openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=direct)
        )
        channel = self.enter_context(grpc.insecure_channel(found[3], [("grpc.enable_http_proxy", 0)]))
        self.grpc = service_pb2_grpc.LanguageModelStub(channel)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def complaints(self):
        """The lines of the log that are not the record of a request."""
        return [line for line in self.log().splitlines() if '"message": "request",' not in line]

    def metrics(self):
        """Each sample's value, by its name and labels as they are printed."""
        lines = (line.rpartition(" ") for line in self.http.get("/metrics").text.splitlines() if line[0] != "#")
        return collections.defaultdict(float, {name: float(value) for name, _, value in lines})

    def workers(self):
        return sorted(psutil.Process(self.process.pid).children(), key=lambda child: child.pid)

    def post(self, **body):
        return self.http.post("/v1/completions", content=json.dumps(body))

    def stream(self, **body):
        return self.http.stream("POST", "/v1/completions", json={"stream": True, **body})
