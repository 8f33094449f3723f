"""The builds of the kernels. setup.py reads this file too, so it imports nothing from the package."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import NamedTuple


class Variant(NamedTuple):
    cpu_flags: tuple[str, ...]  # As /proc/cpuinfo spells them.

    @property
    def compiler_flags(self) -> list[str]:
        common = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
        common += ["-fvisibility=hidden", "-pthread", f"-I{Path(__file__).parent}"]
        return [*common, *(f"-m{flag.replace('_', '')}" for flag in self.cpu_flags)]


_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")
_X86 = {"avx512bf16": Variant((*_AVX512, "avx512_bf16")), "avx512": Variant(_AVX512), "avx2": Variant(_AVX2)}

# The fastest first.
VARIANTS = (_X86 if platform.machine() == "x86_64" else {}) | {"portable": Variant(())}
