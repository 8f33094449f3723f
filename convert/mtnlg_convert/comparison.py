"""Reads a conversion's files back, as any command would, and compares them with its source."""

from __future__ import annotations

from collections import defaultdict

from mtnlg.errors import MtnlgError
from mtnlg.parallel import regions
from mtnlg.weights.base import Weights
from mtnlg_convert.streams import StreamKey, Streams


def compare(source: Streams, result: Weights) -> None:
    """The source is not read again: each of its boxes was hashed as it was streamed."""
    ours, theirs = source.config.model_dump(), result.config.model_dump()
    if changed := source.config.differences(result.config):
        raise _differs(f"it has {changed[0]}={theirs[changed[0]]!r}, not {ours[changed[0]]!r}")
    covered = defaultdict(set)
    for key in source.hashes:
        covered[key.name, key.state].add(key.region)
    for (name, state), shape in source.shapes.items():
        if reason := regions.coverage_error(shape, list(covered[name, state])):
            raise _differs(f"in the {state} of {name}, {reason}")
    total = sum(regions.volume(key.region) * source.dtype(key.name, key.state).itemsize for key in source.hashes)
    read_back = Streams(result, None, weights_only=False, progress=source.progress)
    read_back.start_phase("Comparing", total)

    def check(key: StreamKey) -> None:
        for _ in read_back.of(*key).chunks:
            pass
        same_type = result.dtype(key.name, key.state) == source.dtype(key.name, key.state)
        if read_back.hashes[key] != source.hashes[key] or not same_type:
            raise _differs(f"the {key.state} of {key.name}{regions.label(key.region)} has other values")

    read_back.map_concurrently(check, reversed(source.hashes))  # The newest are the likeliest to be cached.
    cast = " after rounding" if source.rounds else " after the cast" if source.casts else ""
    source.report.append(f"Read back {len(source.shapes):,} tensors: all equal the source's, bit for bit{cast}.")


def _differs(how: str) -> MtnlgError:
    return MtnlgError(f"The result differs from its source, and was not kept: {how}. Check the disk, and try again.")
