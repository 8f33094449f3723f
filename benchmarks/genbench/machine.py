"""The hardware, its measured peaks, and the engines' versions."""

import json
import os
import platform
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from genbench.paths import BENCHMARKS, LLAMA_CPP_SOURCE, PEERS_VENV, REPO
from genbench.settings import OURS

NOTABLE_FLAGS = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8")
PEER_PACKAGES = {
    "openvino": "openvino",
    "onnxruntime": "onnxruntime",
    "ctranslate2": "ctranslate2",
    "transformers": "transformers",
    "torch": "torch",
}


def describe_cpu() -> str:
    first_cpu = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_cpu.splitlines())}
    if "model name" not in info:
        return platform.machine()
    details = [f"family {info.get('cpu family')}", *(f for f in NOTABLE_FLAGS if f in info.get("flags", "").split())]
    return f"{info['model name']} ({', '.join(details)})"


def measure_peaks(threads: int) -> dict[str, float]:
    """Bytes a second under "bandwidth", and operations a second under each arithmetic type."""
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / "peaks"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, BENCHMARKS / "peaks.c", "-o", program], check=True)
        return json.loads(subprocess.check_output([program, str(threads)]))


def versions() -> dict[str, str]:
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=REPO, capture_output=True, text=True)
    found = {OURS: commit.stdout.strip() or "unknown"}
    site_packages = [str(path) for path in PEERS_VENV.glob("lib/*/site-packages")]
    for name, package in PEER_PACKAGES.items():
        for distribution in metadata.distributions(name=package, path=site_packages):
            found[name] = distribution.version
    if LLAMA_CPP_SOURCE.exists():
        found["llama.cpp"] = f"from llama-cpp-python {metadata.Distribution.at(LLAMA_CPP_SOURCE).version}"
    return found
