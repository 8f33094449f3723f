"""The machine code of every Triton kernel, for an A100 and an H100."""

import json
import os
import re
import subprocess
import sys

import pytest

from support.tiny import ROOT

pytestmark = pytest.mark.slow
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 run sm_80's code, with less memory than its 163 kB.


@pytest.fixture(scope="module")
def compiled():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_kernels", "80", "90"]
    output = subprocess.run(command, cwd=ROOT / "tests", env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def launched_kernels():
    """Each jitted function that its module indexes with a grid."""
    for path in ROOT.glob("*/mtnlg*/**/*.py"):
        source, module = path.read_text(), ".".join(path.relative_to(ROOT).with_suffix("").parts[1:])
        for name in re.findall(r"^@triton\.jit.*\ndef (\w+)", source, re.MULTILINE):
            if re.search(rf"\b{name}\[", source):
                yield f"{module}.{name}"


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_no_kernel_spills_registers_or_outgrows_shared_memory(compiled, capability):
    own = [each for each in compiled if each["capability"] == capability]
    assert {each["kernel"] for each in own} >= set(launched_kernels()), "add a case to support/compile_kernels.py"
    assert [each for each in own if each["spilled"] or each["shared"] > SHARED_BYTES[capability]] == []


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_int4_takes_fewer_instructions_than_int8_and_neither_converts_integers(compiled, capability):
    per_weight = {}
    for each in compiled:
        if "loop" in each and each["capability"] == capability:
            multiplies = sum(name in ("HMMA", "HGMMA") for name in each["loop"])  # Each takes 8 of a thread's weights.
            per_weight[each["options"]["BITS"]] = len(each["loop"]) / (8 * multiplies)
            assert not [name for name in each["loop"] if name.startswith("I2F")]
            assert "LDG" not in each["loop"], "every load should be made ahead, into shared memory"
    # An H100 issues 30e12 instructions a second, and reads 6e12 weights of int4.
    assert per_weight[4] < min(per_weight[8], 3.5), per_weight
