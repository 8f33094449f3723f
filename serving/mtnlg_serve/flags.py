"""The model-loading flags that `mtnlg-serve` and `mtnlg-eval` share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mtnlg.utils.cli import positive_int

_COUNT: dict[str, Any] = {"type": positive_int, "metavar": "N"}
# By their names in `Settings`.
LOADING_FLAGS: dict[str, dict[str, Any]] = {
    "tp": _COUNT | {"help": "tensor-parallel worker processes (default: 1)"},
    "pp": _COUNT | {"help": "pipeline stages, each of --tp workers (default: 1)"},
    "backend": {
        "choices": ["cpu", "cuda", "tensorrt", "onnxruntime", "torch"],
        "help": "(default: cuda with a GPU, else cpu; a converted model runs its pieces)",
    },
    "dtype": {"choices": ["fp32", "bf16", "fp16"], "help": "(default: bf16; on a CPU, fp32 weights stay fp32)"},
    "quantize": {"choices": ["int8", "int4"], "help": "quantize the weights while loading; for cpu and cuda"},
    "threads": _COUNT | {"help": "over a host's ranks (default: one for each usable core)"},
    "cache_tokens": _COUNT | {"help": "the size of the KV cache (default: from the free memory)"},
    "cache_dtype": {"choices": ["int8"], "help": "quantize the KV cache; for cpu (default: as --dtype)"},
}


def add_loading_flags(add: Callable[..., object]) -> None:
    for name, options in LOADING_FLAGS.items():
        add(f"--{name.replace('_', '-')}", **options)
