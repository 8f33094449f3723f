import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtnlg.native.variants import VARIANTS
from mtnlg_serve.backends.cpu import library
from mtnlg_train.layers import native
from tiny import ROOT

PACKAGES = {"serving": (library.FOLDER, []), "training": (native._FOLDER, ["-fopenmp"])}


@pytest.fixture(scope="module", params=PACKAGES)
def run_sanitized(request, tmp_path_factory):
    package, own_flags = PACKAGES[request.param]
    folder = tmp_path_factory.mktemp("sanitized")
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not runtimes[0].startswith("/"):
        pytest.skip("gcc has no AddressSanitizer here")

    def build(variant):
        flags = [*VARIANTS[variant].compiler_flags, "-O1", "-fsanitize=address", "-Wall", "-Werror", "-fPIC", "-shared"]
        # Checks as calls compile several times faster in unrolled tiles.
        flags += ["--param=asan-instrumentation-with-call-threshold=0", "-fno-sanitize-address-use-after-scope"]
        sources = sorted(package.glob("kernels/*.c"))
        built = folder / f"_kernels_{variant}.so"
        subprocess.run(["gcc", *flags, *own_flags, *sources, "-lm", "-o", built], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(build, library.usable_variants()))
    env = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, ROOT / f"tests/kernels/sanitized_{request.param}.py", folder]
    return lambda *arguments: subprocess.run(
        [*command, *arguments], env=os.environ | env, capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize("variant", library.usable_variants())
def test_the_kernels_stay_inside_their_buffers(run_sanitized, variant):
    result = run_sanitized(variant)
    assert (result.returncode, result.stdout) == (0, "finished\n"), result.stderr


def test_the_sanitizer_sees_an_overflow(run_sanitized):
    assert "heap-buffer-overflow" in run_sanitized("portable", "overflow").stderr
