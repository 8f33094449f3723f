"""Formats sizes and rates for people."""

from __future__ import annotations

GIB = 1 << 30


def size(count: float) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count / (1 << 20):,.0f} MiB"


def flops(rate: float) -> str:
    for prefix, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9)):
        if rate >= scale:
            return f"{figure(rate / scale)} {prefix}FLOP/s"
    return f"{figure(rate / 1e6)} MFLOP/s"


def figure(value: float) -> str:
    """Three significant digits, or the whole integer part."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"
