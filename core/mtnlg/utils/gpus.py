"""This host's GPUs. One that torch cannot start is an error, since the CPU would be a hundred times slower.

Importing this does not import torch.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg.utils.host import read_setting

_ROOT = Path("/")
_NVIDIA_VERSION = "proc/driver/nvidia/version"
_HIDDEN = ("", "-1", "NoDevFiles")  # The last is Slurm's.
_OLDEST_DRIVER = {12: 525, 13: 580}  # By CUDA's major version.
_USE_CPU = "To use the CPU instead, set CUDA_VISIBLE_DEVICES= (empty)."
_SECONDS_TO_ASK = 300
AMPERE, HOPPER = 80, 90


class GpuInfo(NamedTuple):
    name: str
    memory: int  # Bytes.
    capability: int  # 90 for 9.0.


def half_precision(*capabilities: int) -> Literal["bf16", "fp16"]:
    """The 16-bit type that all these GPUs compute in."""
    return "bf16" if min(capabilities) >= AMPERE else "fp16"


def may_have_gpu() -> bool:
    """False if the GPUs are hidden, or there is no driver of the kind that torch was built for."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _HIDDEN:
        return False
    nvidia, amd, wsl = ((_ROOT / "dev" / name).exists() for name in ("nvidiactl", "kfd", "dxg"))
    # NVIDIA's device files may appear only at first use. Under WSL there are none, and any maker's GPU gives dxg.
    nvidia = nvidia or ((wsl or (_ROOT / _NVIDIA_VERSION).exists()) and _driver_cuda() is not None)
    if not (kinds := ["cuda"] * nvidia + ["hip"] * (amd or wsl)):
        return False
    spec = find_spec("torch")
    build = read_setting(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ""
    return bool(re.search(rf"^({'|'.join(kinds)})\b.*= (?!None)", build, re.MULTILINE)) if build else nvidia


def start_gpus() -> list[GpuInfo]:
    """Starts CUDA in this process, which must not fork afterwards. Empty on a host that has no GPU."""
    if not may_have_gpu():
        return []
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # Ours says the same, with the fix.
            torch.cuda.init()
            found = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise _cannot_start(re.split(r"\.\s|\n", str(error).strip())[0].rstrip(".")) from None
    if not found:
        raise _cannot_start("It finds no device")
    gpus = [GpuInfo(each.name, each.total_memory, 10 * each.major + each.minor) for each in found]
    for gpu in gpus:
        if not _has_kernels(gpu.capability, torch.cuda.get_arch_list()):
            fix = _cu126_advice() if gpu.capability < AMPERE else "Install a torch built for a newer CUDA"
            raise _cannot_start(f"It has no kernels for the {gpu.name} (sm_{gpu.capability})", fix)
    return gpus


@cache
def probe_gpus() -> list[GpuInfo]:
    """`start_gpus` in another process, for one that will fork or must not import torch."""
    if not may_have_gpu():
        return []
    try:
        command = [sys.executable, "-P", "-m", __name__]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_TO_ASK, check=True)
        answer = json.loads(done.stdout.splitlines()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip().rpartition("\n")[2]
        raise MtnlgError(
            f"torch failed when asked for this host's GPUs ({cause}). {describe_driver()}. Check it with nvidia-smi. "
            + _USE_CPU
        ) from error
    if isinstance(answer, str):
        raise MtnlgError(answer)
    return [GpuInfo(*gpu) for gpu in answer]


def missing_for_triton(interpreted: bool = False) -> str | None:
    """What Triton's kernels lack here, and the fix, to follow the word "needs"."""
    if not find_spec("triton"):
        return "Triton, which comes with torch's CUDA builds. Run: pip install triton"
    if interpreted:
        return None
    if not any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
        return "a C compiler, with which Triton launches its kernels. Install gcc."
    folders = [sysconfig.get_path("include"), *os.environ.get("CPATH", "").split(os.pathsep)]
    if not any(Path(folder, "Python.h").is_file() for folder in filter(None, folders)):
        package = "python{}.{}-dev".format(*sys.version_info)
        return f"Python's headers, with which Triton launches its kernels. Install {package}."
    return None


def describe_driver() -> str:
    number, cuda = re.search(r"\b\d{3}\.[\d.]+", read_setting(_ROOT / _NVIDIA_VERSION)), _driver_cuda()
    name = f"The NVIDIA driver is {number[0] if number else 'of an unknown version'}"
    return f"{name}, for CUDA {cuda[0]}.{cuda[1]}" if cuda else f"{name}, and its libcuda.so.1 does not load"


def _driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs. Asking does not start it."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _has_kernels(capability: int, architectures: Sequence[str]) -> bool:
    """Machine code runs on its own generation, and PTX on any later one too."""
    built = [(kind, int(number)) for kind, number in re.findall(r"\b(sm|compute)_(\d+)", " ".join(architectures))]
    return not built or any(
        number <= capability and (kind == "compute" or number // 10 == capability // 10) for kind, number in built
    )


def _cannot_start(cause: str, fix: str | None = None) -> MtnlgError:
    import torch

    if not torch.version.cuda:
        return MtnlgError(f"torch {torch.__version__} cannot start this host's GPU: {cause}. Check ROCm. {_USE_CPU}")
    major, driver = int(torch.version.cuda.split(".")[0]), _driver_cuda()
    if not fix and driver and driver[0] < major:
        fix = f"Update it to {f'R{_OLDEST_DRIVER[major]} or later' if major in _OLDEST_DRIVER else 'the newest'}"
        fix += f". {_cu126_advice('Or install')}" * (driver[0] == 12)
    if not fix:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        fix = "Check that nvidia-smi lists a GPU" + f" for CUDA_VISIBLE_DEVICES={visible}" * bool(visible)
    return MtnlgError(
        f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot start this host's GPU: {cause}. "
        f"{describe_driver()}. {fix}. {_USE_CPU}"
    )


def _cu126_advice(verb: str = "Install") -> str:
    import torch

    wheel = f"torch=={torch.__version__.partition('+')[0]}+cu126"
    return f"{verb} torch for CUDA 12.6: `pip install {wheel} --index-url https://download.pytorch.org/whl/cu126`"


if __name__ == "__main__":
    try:
        print(json.dumps(start_gpus()))
    except MtnlgError as refusal:
        print(json.dumps(str(refusal)))
