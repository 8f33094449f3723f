"""Reads a conversion's files back, as any command would, and compares them with what its source gave."""

from __future__ import annotations

from collections import defaultdict

from mtnlg.errors import MtnlgError
from mtnlg.parallel import regions
from mtnlg.parallel.sharding import stored_params
from mtnlg.weights.base import Weights
from mtnlg_convert.streams import Box, Streams


def compare(source: Streams, result: Weights) -> None:
    """The source is not read again: each of its boxes left a digest as it passed."""
    ours, theirs = source.config.model_dump(), result.config.model_dump()
    if changed := [field for field in ours if ours[field] != theirs[field] and field != "family"]:
        raise _differs(f"it has {changed[0]}={theirs[changed[0]]!r}, not {ours[changed[0]]!r}")
    covered = defaultdict(set)
    for box in source.digests:
        covered[box.name, box.state].add(box.region)
    tensors = [(entry, state) for entry in stored_params(source.config) for state in source.states]
    for entry, state in tensors:
        if fault := regions.coverage_fault(entry.shape, list(covered[entry.name, state])):
            raise _differs(f"in the {state} of {entry.name}, {fault}")
    total = sum(regions.volume(box.region) * source.dtype(box.name, box.state).itemsize for box in source.digests)
    read_back = Streams(result, None, weights_only=False, progress=source.progress)
    read_back.expect("Comparing", total)

    def check(box: Box) -> None:
        for _ in read_back.of(*box).chunks:
            pass
        same_type = result.dtype(box.name, box.state) == source.dtype(box.name, box.state)
        if read_back.digests[box] != source.digests[box] or not same_type:
            raise _differs(f"the {box.state} of {box.name}{regions.label(box.region)} has other values")

    read_back.side_by_side(check, reversed(source.digests))  # The newest are the likeliest to be cached.
    cast = " after the cast" if source.casts else ""
    source.report.append(f"Read back {len(tensors):,} tensors: all equal the source's, bit for bit{cast}.")


def _differs(how: str) -> MtnlgError:
    return MtnlgError(f"The result differs from its source, and was not kept: {how}. Check the disk, and try again.")
