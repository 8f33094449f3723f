"""Boxes within a tensor: one range of indices for each axis."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

Region = tuple[range, ...]


def whole(shape: Sequence[int]) -> Region:
    return tuple(range(size) for size in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(map(len, region))


def volume(region: Region) -> int:
    return math.prod(shape_of(region))


def with_axis(region: Region, axis: int, extent: range) -> Region:
    return (*region[:axis], extent, *region[axis + 1 :])


def shifted(extent: range, by: int) -> range:
    return range(extent.start + by, extent.stop + by)


def intersect(a: Region, b: Region) -> Region | None:
    common = tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return common if all(common) else None


def relative(inner: Region, outer: Region) -> Region:
    """`inner`, counted from the corner of `outer`."""
    return tuple(shifted(x, -y.start) for x, y in zip(inner, outer, strict=True))


def index(region: Region) -> tuple[slice, ...]:
    return tuple(slice(extent.start, extent.stop) for extent in region)


def label(region: Region) -> str:
    return "[" + ",".join(f"{extent.start}:{extent.stop}" for extent in region) + "]"


def row_chunks(region: Region, elements: int) -> Iterator[Region]:
    """`region` in order, as runs of whole rows with at most `elements` in each (one row at least)."""
    rows, step = region[0], max(1, elements // volume(region[1:]))
    for start in range(0, len(rows), step):
        yield with_axis(region, 0, rows[start : start + step])


def coverage_error(shape: Sequence[int], regions: Sequence[Region]) -> str | None:
    """Why `regions` do not hold each element of a tensor of `shape` exactly once, or None if they do."""
    for region in regions:
        if len(region) != len(shape) or intersect(region, whole(shape)) != region:
            return f"{label(region)} lies outside its shape {list(shape)}"
    cuts = [
        sorted({0, size, *(edge for region in regions for edge in (region[axis].start, region[axis].stop))})
        for axis, size in enumerate(shape)
    ]
    for cell in product(*([range(*pair) for pair in pairwise(edges)] for edges in cuts)):
        count = sum(all(x.start in y for x, y in zip(cell, region, strict=True)) for region in regions)
        if count != 1:
            return f"{label(cell)} is " + (f"stored {count} times" if count else "missing")
    return None
