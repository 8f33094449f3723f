"""Train a small model at tp=2, pp=2 on Python's documentation, reshard it, serve it, and ask over both protocols."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from pydoc_data.topics import topics

import grpc

from mtnlg.utils.cli import run_command
from mtnlg.utils.gpus import probe_gpus
from mtnlg_serve.v1 import service_pb2, service_pb2_grpc

RECIPE = """\
model: {family: llama, layers: 2, hidden: 128, heads: 4, context: 64}
tokenizer: {train: 1024}
data: python-docs.txt
data_cache: tokenized
steps: 400
batch: 16
micro_batch: 8
lr: 3e-3
"""
PROMPT, NEW_TOKENS = "If the object is", 40
RANKS = 4


def announce(command: str) -> list[str]:
    print(f"\n$ {command}", flush=True)
    program, *arguments = shlex.split(command)
    return [str(Path(sys.executable).with_name(program)), *arguments]


def run(command: str, folder: Path) -> None:
    if status := subprocess.run(announce(command), cwd=folder).returncode:
        sys.exit(status)


def fetch(url: str, body: bytes | None = None) -> bytes:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return bytes(response.read())


def ask_over_http(address: str) -> str:
    body = json.dumps({"prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0.7, "seed": 1}).encode()
    return str(json.loads(fetch(f"http://{address}/v1/completions", body))["choices"][0]["text"])


def ask_over_grpc(address: str) -> str:
    sampling = service_pb2.Sampling(max_tokens=NEW_TOKENS, temperature=0.7, seed=1)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stream = service_pb2_grpc.LanguageModelStub(channel).GenerateStream(
            service_pb2.GenerateRequest(prompt=PROMPT, sampling=sampling)
        )
        return "".join(choice.text for response in stream for choice in response.choices)


def main(folder: Path) -> None:
    if 0 < (gpus := len(probe_gpus())) < RANKS:
        print(f"The demo's {RANKS} ranks would need a GPU each, and this host has {gpus}. It runs on the CPU.\n")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    (folder / "python-docs.txt").write_text("\n".join(topics[name] for name in sorted(topics)), encoding="utf-8")
    (folder / "demo.yaml").write_text(RECIPE)
    print(f"demo.yaml:\n{RECIPE}", end="")
    run("mtnlg-train demo.yaml --tp 2 --pp 2 --out run", folder)
    metrics = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    print("Loss:", " -> ".join(f"{step['loss']:.2f}" for step in [*metrics[::80], metrics[-1]]))
    run("mtnlg-convert run resharded --tp 3 --pp 1", folder)
    command = announce("mtnlg-serve resharded --tp 2 --port 0 --log-level warning")
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = server.stdout.readline() if server.stdout else ""
            if not (addresses := re.search(r"http://(\S+) and grpc://(\S+)", ready)):
                sys.exit("The server did not start.")
            print(f"{ready}Its page has {len(fetch(f'http://{addresses[1]}/')):,} bytes of HTML.\n")
            over_http, over_grpc = ask_over_http(addresses[1]), ask_over_grpc(addresses[2])
        finally:
            server.terminate()
    print(f"Prompt: {PROMPT!r}\nHTTP:   {over_http!r}\ngRPC:   {over_grpc!r}")
    if over_http != over_grpc:
        sys.exit("The two protocols gave different replies to one seed.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="mtnlg-demo-") as scratch:
        run_command("demo", lambda: main(Path(scratch)))
