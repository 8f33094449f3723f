"""The builds of the kernels. setup.py reads this file too, so it imports nothing from the package."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import NamedTuple

_COMMON = ("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")


class Variant(NamedTuple):
    cpu_flags: tuple[str, ...] = ()  # As /proc/cpuinfo spells them.
    own_flags: tuple[str, ...] = ()  # The compiler's.

    @property
    def compiler_flags(self) -> list[str]:
        return [*_COMMON, "-fvisibility=hidden", "-pthread", f"-I{Path(__file__).parent}", *self.own_flags]

    @property
    def uses_amx(self) -> bool:
        return "-DWITH_AMX" in self.own_flags

    def plus(self, cpu_flags: str, own_flags: str) -> Variant:
        return Variant((*self.cpu_flags, *cpu_flags.split()), (*self.own_flags, *own_flags.split()))


_PORTABLE = Variant()
_AVX2 = _PORTABLE.plus("avx2 fma", "-mavx2 -mfma")
_AVX512 = _AVX2.plus(
    "avx512f avx512bw avx512dq avx512vl avx512_vnni", "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni"
)
_AVX512_BF16 = _AVX512.plus("avx512_bf16", "-mavx512bf16")
_AMX = _AVX512_BF16.plus("amx_tile amx_int8 amx_bf16", "-DWITH_AMX")

BY_MACHINE = {
    "x86_64": {"amx": _AMX, "avx512bf16": _AVX512_BF16, "avx512": _AVX512, "avx2": _AVX2},
    "aarch64": {"dotprod": _PORTABLE.plus("asimddp", "-march=armv8.2-a+dotprod")},
}

# What an install builds, the most capable first.
VARIANTS = BY_MACHINE.get(platform.machine(), {}) | {"portable": _PORTABLE}

# Built only on request, and never chosen.
FOR_TESTS = {"amx_emulated": _AVX512.plus("", "-DWITH_AMX -DEMULATE_AMX")}
