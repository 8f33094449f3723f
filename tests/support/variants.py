"""The variants that tests run: those that this CPU has, and AMX through its emulation."""

import fcntl
import os
import subprocess
import sys
from functools import cache

from mtnlg.native.builds import missing_cpu_flags
from mtnlg_serve.backends.cpu.library import usable_variants
from support.tiny import ROOT

EMULATED = "amx_emulated"
TESTED_VARIANTS = usable_variants() + ([] if missing_cpu_flags(EMULATED) else [EMULATED])


@cache
def built(variant):
    """`variant`. The emulation is compiled on first use, and again once its sources have changed."""
    if variant == EMULATED:
        with (ROOT / "setup.py").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace", "--build-lib", "build/emulated"]
            subprocess.run(command, cwd=ROOT, env=os.environ | {"MTNLG_VARIANTS": variant}, check=True)
    return variant
