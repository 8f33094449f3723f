"""Each engine, in every setting that might be its best."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from genbench.paths import LLAMA_CPP_SOURCE, PEERS_PYTHON
from genbench.workloads import ALL_WORKLOADS, LONG_WORKLOADS

OURS = "mtnlg"
PEERS = ("openvino", "llama.cpp", "ctranslate2", "transformers")
GPU_PEERS = ("vllm", "transformers")
PRECISIONS = ("int8", "bf16", "int4")
OUR_PYTHON = Path(sys.executable)
NO_TELEMETRY = dict.fromkeys(
    [
        "VLLM_NO_USAGE_STATS",
        "OPENVINO_TELEMETRY_OPTOUT",
        "NNCF_CI",
        "ORT_DISABLE_TELEMETRY",
        "HF_HUB_DISABLE_TELEMETRY",
    ],
    "1",
)


@dataclass(frozen=True)
class Setting:
    engine: str
    variant: str
    options: dict[str, Any]
    env: dict[str, str] = field(default_factory=dict)
    # The variant that has the same weights and near enough the same arithmetic, and so stands for this one's quality.
    quality_variant: str | None = None
    python: Path = PEERS_PYTHON
    package: str = "genbench"
    workloads: tuple[str, ...] = tuple(ALL_WORKLOADS)  # Those on which it may be its engine's best.

    @property
    def name(self) -> str:
        return f"{self.engine} {self.variant}"

    @property
    def adapter(self) -> str:
        return f"{self.package}.engines.{'ours' if self.engine == OURS else self.engine.replace('.', '_')}"


def _llama_cpp(weights: str) -> list[Setting]:
    """From each build that setup_peers.sh has made, since one may crash where another runs."""
    builds: dict[str, dict[str, str]] = {weights: {}}
    for folder in sorted(LLAMA_CPP_SOURCE.glob("build-*/bin")):
        builds[f"{weights} {folder.parent.name.removeprefix('build-')}"] = {"LLAMA_CPP_LIB_PATH": str(folder)}
    file, settings = f"{weights.lower()}.gguf", []
    for name, env in builds.items():
        settings += [
            Setting("llama.cpp", name, {"file": file, "flash_attention": False}, env),
            Setting("llama.cpp", f"{name} flash", {"file": file, "flash_attention": True}, env, quality_variant=name),
        ]
    return settings


def _openvino(variant: str, weights: str, **properties: Any) -> list[Setting]:
    options = {"weights": weights, "properties": properties}
    unchunked = options | {"step_tokens": LONG_WORKLOADS["passage"].prompt_tokens}
    return [
        Setting("openvino", variant, options),
        Setting("openvino", f"{variant} unchunked", unchunked, quality_variant=variant, workloads=("passage",)),
    ]


REFERENCE = Setting("transformers", "fp32", {"dtype": "float32"})
TRANSFORMERS_BF16 = Setting("transformers", "bf16", {"dtype": "bfloat16"})
# Packing needs MKL, whose int8 matmuls on other makers' CPUs are several times slower than the default oneDNN's.
_CTRANSLATE2_PACKED = Setting("ctranslate2", "int8 packed", {}, {"CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"})
# The likely winners come first, so that the probes of the rest can be cut short.
_PEER_SETTINGS = {
    "int8": [
        *_openvino("int8", "int8"),
        *_openvino("int8 f32 group 64", "int8", INFERENCE_PRECISION_HINT="f32", DYNAMIC_QUANTIZATION_GROUP_SIZE=64),
        *_llama_cpp("Q8_0"),
        Setting("ctranslate2", "int8", {}),
        *([_CTRANSLATE2_PACKED] if "GenuineIntel" in Path("/proc/cpuinfo").read_text() else []),
        REFERENCE,
        TRANSFORMERS_BF16,
    ],
    "bf16": [
        *_openvino("bf16", "fp32", INFERENCE_PRECISION_HINT="bf16"),
        TRANSFORMERS_BF16,
        *_llama_cpp("BF16"),
        *_llama_cpp("F16"),
    ],
    "int4": _llama_cpp("Q4_0"),
}


def peer_settings(precision: str, peers: list[str]) -> list[Setting]:
    return [setting for setting in _PEER_SETTINGS[precision] if setting.engine in peers]


# The peers' own environment has torch's CPU build, so on a GPU transformers runs in ours.
GPU_REFERENCE = Setting("transformers", "cuda fp32", {"dtype": "float32", "device": "cuda"}, python=OUR_PYTHON)


def gpu_peer_settings(peers: list[str], vllm_python: Path) -> list[Setting]:
    """In bf16 at every precision: for int8 or int4 weights, they need another checkpoint or another library."""
    settings = [
        Setting("vllm", "bf16", {}, python=vllm_python),
        Setting("transformers", "cuda bf16", {"dtype": "bfloat16", "device": "cuda"}, python=OUR_PYTHON),
    ]
    return [setting for setting in settings if setting.engine in peers]


def our_settings(precision: str, kernels: str | None, gpu: bool = False) -> list[Setting]:
    """The first has the defaults."""
    weights = {"dtype": "bf16", "quantize": None} if precision == "bf16" else {"dtype": None, "quantize": precision}
    # On a GPU the cache would take the memory that the peers need.
    backend = {"backend": "cuda", "cache_tokens": 10240} if gpu else {"backend": "cpu", "kernels": kernels}
    variant = f"cuda {precision}" if gpu else f"{precision} {kernels}" if kernels else precision
    default = Setting(OURS, variant, weights | backend, python=OUR_PYTHON)
    if gpu or precision != "int8":
        return [default]
    options = default.options | {"cache_dtype": "int8"}
    return [default, replace(default, variant=f"{variant} cache int8", options=options, workloads=(*LONG_WORKLOADS,))]
