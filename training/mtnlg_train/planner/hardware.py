"""GPU and interconnect specifications, from their data sheets."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from mtnlg.errors import MtnlgError, suggestion
from mtnlg_train.planner.units import GIB

USABLE_FRACTION = 0.95  # Of a GPU's memory. The rest is for the driver and for fragmentation.


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float  # GiB.
    tflops: float  # Dense, in 16 bits.
    fp32_tflops: float
    bandwidth: float  # GB/s, of its memory.
    link: float  # GB/s each way, to the other GPUs of its host.
    network: float  # Gbit/s between hosts, for each GPU.
    per_host: int = 8
    bf16: bool = True

    @property
    def usable_bytes(self) -> int:
        return int(self.memory * GIB * USABLE_FRACTION)

    def peak(self, precision: str) -> float:
        return (self.fp32_tflops if precision == "fp32" else self.tflops) * 1e12


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("v100-16gb", 16, 125, 15.7, 900, 150, 50, bf16=False),  # DGX-1
        Gpu("v100-32gb", 32, 125, 15.7, 900, 150, 50, per_host=16, bf16=False),  # DGX-2
        Gpu("a100-40gb", 40, 312, 19.5, 1555, 300, 200),
        Gpu("a100-80gb", 80, 312, 19.5, 2039, 300, 200),
        Gpu("h100-80gb", 80, 989, 67, 3350, 450, 400),
    )
}
_SHORT_NAMES = {"v100": "v100-32gb", "a100": "a100-80gb", "h100": "h100-80gb"}
_REQUIRED = ("memory", "tflops", "bandwidth", "link", "network")
_FIGURES = (*_REQUIRED, "fp32_tflops", "per_host")
EXAMPLE = "memory=48,tflops=362,bandwidth=864,link=32,network=100"


def find_gpu(text: str) -> Gpu:
    """A known name, `key=value` pairs, or a name and then the pairs that differ."""
    parts = [part.strip() for part in text.lower().split(",")]
    base = None
    if "=" not in parts[0]:
        name = parts.pop(0)
        if (base := GPUS.get(_SHORT_NAMES.get(name, name))) is None:
            raise MtnlgError(f"--gpu: '{name}' is not known. {suggestion(name, GPUS)} Or describe it, as {EXAMPLE}.")
        if not parts:
            return base
    given = dict(map(_parse_figure, parts))
    if base is None:
        if missing := [key for key in _REQUIRED if key not in given]:
            raise MtnlgError(f"--gpu: the description lacks {', '.join(missing)}. A whole one is {EXAMPLE}.")
        base = replace(GPUS["a100-80gb"], fp32_tflops=0.0)
    figures: dict[str, Any] = {key: given.get(key, getattr(base, key)) for key in _FIGURES}
    return Gpu(name=",".join(text.lower().split()).replace(",,", ","), bf16=base.bf16, **figures)


def gpu_called(device_name: str) -> Gpu | None:
    """The known GPU that matches the driver's name for a device. PCIe and NVL cards have lower clocks."""
    words = set(device_name.upper().replace("-", " ").split())
    if "MIG" in words or (words & {"PCIE", "NVL"} and "A100" not in words):
        return None
    return next((GPUS[name] for short, name in _SHORT_NAMES.items() if short.upper() in words), None)


def _parse_figure(part: str) -> tuple[str, float]:
    key, _, text = (side.strip() for side in part.partition("="))
    if key not in _FIGURES:
        raise MtnlgError(f"--gpu: '{key}' is not a figure of a GPU. {suggestion(key, _FIGURES)}")
    try:
        value = int(text) if key == "per_host" else float(text)
    except ValueError:
        value = math.nan
    if not 1e-3 <= value <= 1e6:
        kind = "a whole number" if key == "per_host" else "a number"
        raise MtnlgError(f"--gpu: {key} must be {kind} above 0 and up to a million, not '{text}'. Example: {EXAMPLE}.")
    return key, value
