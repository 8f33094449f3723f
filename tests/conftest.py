import os

import hypothesis
import pytest

from mtnlg_serve.backends.registry import may_have_gpu

# Tests run side by side, and an OpenMP thread that spins while it waits takes another test's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
if not may_have_gpu():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, and torch or DeepSpeed may import Triton at any time.

# Neither luck nor a busy machine may decide a property test.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    # Workers must collect the same ids, and the bytes of a gzip or zip file hold the time when they were made.
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU, and torch finds none")
