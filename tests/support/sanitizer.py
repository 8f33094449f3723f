"""Builds a package's C kernels with AddressSanitizer, and runs a script on them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtnlg.native.variants import FOR_TESTS, VARIANTS
from support.tiny import ROOT
from support.variants import TESTED_VARIANTS


def sanitized(package, script, folder, own_flags=()):
    """A function that runs `script` with `folder`, where the builds are, and its own arguments."""
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not runtimes[0].startswith("/"):
        pytest.skip("gcc has no AddressSanitizer here")

    def build(variant):
        flags = [*(VARIANTS | FOR_TESTS)[variant].compiler_flags, "-O1"]
        flags += ["-fsanitize=address", "-Wall", "-Werror", "-fPIC", "-shared"]
        # Checks as calls compile several times faster in unrolled tiles.
        flags += ["--param=asan-instrumentation-with-call-threshold=0", "-fno-sanitize-address-use-after-scope"]
        sources = sorted(package.glob("kernels/**/*.c"))
        built = folder / f"_kernels_{variant}.so"
        subprocess.run(["gcc", *flags, *own_flags, f"-I{package}/kernels", *sources, "-lm", "-o", built], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(build, TESTED_VARIANTS))
    paths = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": paths}
    return lambda *arguments: subprocess.run(
        [sys.executable, script, folder, *arguments], env=env, capture_output=True, text=True, timeout=300
    )
