"""Triton's perf_analyzer over both transports, on the inputs that genai-perf writes for it."""

import json
import os
import subprocess

import pytest

from support import tiny
from support.servers import Server

pytestmark = pytest.mark.clients
REQUESTS, TOKENS = 12, 7
STREAMING = ["-i", "grpc", "--async", "--streaming"]
TEXT = {"text_input": ["Hello there"], "exclude_input_in_output": [True]}
VLLM = TEXT | {"sampling_parameters": [json.dumps({"max_tokens": str(TOKENS), "min_tokens": str(TOKENS)})]}
TENSORRT_LLM = TEXT | {"max_tokens": [TOKENS], "min_length": [TOKENS]}
IDS = {"input_ids": {"content": [5, 6, 7], "shape": [3]}, "input_lengths": [3], "request_output_len": [TOKENS]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tiny.save_hf_model(folder := tmp_path_factory.mktemp("gpt2"), "gpt2")
    with Server(folder, "--threads", 1) as running:
        yield running
        assert not running.complaints()


@pytest.mark.parametrize(
    ("flags", "inputs"),
    [
        (["-i", "http"], VLLM),
        (["-i", "http", "--input-tensor-format", "json", "--output-tensor-format", "json"], TENSORRT_LLM),
        (STREAMING, VLLM | {"stream": [True], "model": "tiny"}),
        ([*STREAMING, "--shape", "max_tokens:1", "--shape", "text_input:1"], TENSORRT_LLM),
        (STREAMING, IDS | {"min_length": [TOKENS], "streaming": [True]}),
    ],
    ids=["http", "http-json", "grpc-vllm", "grpc-tensorrt-llm", "grpc-ids"],
)
def test_perf_analyzer_measures(served, clients_bin, tmp_path, flags, inputs):
    (data := tmp_path / "inputs.json").write_text(json.dumps({"data": [inputs]}))
    address = served.grpc_address if "grpc" in flags else f"127.0.0.1:{served.port}"
    command = [clients_bin / "perf_analyzer", "-m", "tiny", "-u", address, "--input-data", data, *flags]
    command += ["--concurrency-range", "3", "--request-count", str(REQUESTS)]
    # It links the CUDA runtime, which it does not use here.
    libraries = [*clients_bin.parent.glob("lib/*/site-packages/nvidia/cuda_runtime/lib"), os.getenv("LD_LIBRARY_PATH")]
    environment = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, libraries)))}
    before = served.metrics()["mtnlg_generated_tokens_total"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Request count: {REQUESTS}\n" in done.stdout
    assert f"Successful request count: {REQUESTS}\n" in done.stdout
    assert served.metrics()["mtnlg_generated_tokens_total"] - before == REQUESTS * TOKENS
