"""The GPU, its measured peaks, and the versions of the engines that run on it."""

import subprocess
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from mtnlg.utils.gpus import probe_gpus


def name() -> str | None:
    return next((gpu.name for gpu in probe_gpus()), None)


def versions(vllm_python: Path) -> dict[str, str]:
    found = {package: metadata.version(package) for package in ("torch", "triton", "transformers")}
    script = "from importlib.metadata import version; print(version('vllm'))"
    vllm = subprocess.run([vllm_python, "-c", script], capture_output=True, text=True).stdout.strip()
    return found | {"vllm": vllm} if vllm else found


def measure_peaks(device: str = "cuda", side: int = 8192) -> dict[str, float]:
    """As `machine.measure_peaks`. Quantized weights are multiplied in bf16, so its peak stands for int8's."""
    import torch

    def seconds(work: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(8):
                result = work()
            result.flatten()[0].item()  # Waits for the device.
            times.append((time.perf_counter() - start) / 8)
        return min(times)

    large = torch.ones(4 * side, side, device=device)
    peaks = {"bandwidth": large.nbytes / seconds(large.sum)}
    for precision, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        square = torch.randn(side, side, dtype=dtype, device=device)
        peaks[precision] = 2 * side**3 / seconds(lambda square=square: square @ square)
    return peaks | {"int8": peaks["bf16"]}
