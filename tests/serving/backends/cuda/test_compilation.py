import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mtnlg_serve.backends.cuda import kernels

pytestmark = pytest.mark.slow
SHARED_BYTES = 99 * 1024  # The most that a block may have on sm_86 and sm_89. sm_80 has 163 kB, and sm_90 227.


def test_every_kernel_compiles_for_a100_and_h100_and_fits_in_shared_memory():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    runs = [subprocess.Popen([*command, target], env=env, stdout=subprocess.PIPE, text=True) for target in ("80", "90")]
    outputs = [run.communicate()[0] for run in runs]
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = {
        line.split("[")[0].strip() for line in sources.splitlines() if line.lstrip().startswith("_") and "](" in line
    }
    for run, output in zip(runs, outputs, strict=True):
        assert run.returncode == 0
        compiled = [json.loads(line) for line in output.splitlines()]
        assert {each["kernel"] for each in compiled} == launched
        assert all(each["cubin"] and each["shared"] <= SHARED_BYTES for each in compiled), output
