"""Builds TensorRT engines on a host's other GPUs, each in a process of its own, while the converter uses one."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from mtnlg.onnx.manifest import read_pieces
from mtnlg.onnx.trt_engine_cache import EngineCache
from mtnlg.onnx.trt_library import Library, load_library


def build_ranks(folder: Path, library: Library, gpu: str, part: int = 0, parts: int = 1) -> EngineCache:
    """Builds what is missing, for part number `part` of the ranks. Returns the last one's engines."""
    manifest = read_pieces(folder)
    for index in range(part, len(manifest.programs), parts):
        engines = EngineCache(folder, *divmod(index, manifest.conversion.tp), manifest)
        engines.prepare(library, gpu, engines.sizes.large)
    return engines


@contextmanager
def building_on(devices: Sequence[int], folder: Path, library: Library, gpu: str) -> Iterator[None]:
    """Each of `devices` builds a part of the ranks, and leaves part 0 to the caller.

    They report nothing. What one fails to build is still missing afterwards, and the caller then meets the same error.
    """
    with ExitStack() as stack:
        workers = []
        for part, device in enumerate(devices, 1):
            arguments = map(str, (folder, library.name, gpu, device, part, len(devices) + 1))
            command = [sys.executable, "-P", "-m", __name__, *arguments]
            workers.append(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)))
            stack.callback(workers[-1].kill)
        yield
        for worker in workers:
            worker.wait()


def _work(folder: str, library: str, gpu: str, device: str, part: str, parts: str) -> None:
    if torch.cuda.is_available():  # TensorRT-RTX builds without one.
        torch.cuda.set_device(int(device))
    build_ranks(Path(folder), load_library(library), gpu, int(part), int(parts))


if __name__ == "__main__":
    _work(*sys.argv[1:])
