"""ZeRO-1's sum of the gradients over the data ranks, a bucket at a time while the last backward pass still runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from mtnlg_train.config.buffer_sizes import OVERLAP_ELEMENTS

_FEWEST_BUCKETS = 4


@dataclass
class _Bucket:
    names: set[str] = field(default_factory=set)
    ranges: list[range] = field(default_factory=list)  # Of the flat gradient.


class GradBuckets:
    """Each part of `flat` is reduced onto the data rank whose partition it lies in. All ranks keep one order.

    `places` are the parameters' ranges, in the order of the forward pass. The `late` ones wait for `finish`.
    """

    def __init__(
        self, flat: torch.Tensor, places: Mapping[str, range], late: Collection[str], group: dist.ProcessGroup | None
    ) -> None:
        self._flat, self._group, self._partition = flat, group, len(flat) // dist.get_world_size(group)
        self._complete: set[str] = set()
        self._works: list[dist.Work] = []
        size, buckets = min(OVERLAP_ELEMENTS, len(flat) // _FEWEST_BUCKETS), [_Bucket()]
        for name in reversed(list(places)):
            if name not in late:
                if sum(map(len, buckets[-1].ranges)) >= size:
                    buckets.append(_Bucket())
                buckets[-1].names.add(name)
                _merge(buckets[-1].ranges, places[name])
        self._buckets = buckets if self._partition < len(flat) else []
        self._late = [places[name] for name in late] if self._buckets else []
        self._waiting = deque(self._buckets)

    def complete(self, name: str) -> None:
        """Nothing more will be added to this parameter's gradient in this step."""
        self._complete.add(name)
        while self._waiting and self._waiting[0].names <= self._complete:
            self._start(self._waiting.popleft().ranges)

    def finish(self) -> None:
        """After this, this rank's partition has the sums. The rest of `flat` has no meaning."""
        for bucket in self._waiting:
            self._start(bucket.ranges)
        self._start(self._late)
        for work in self._works:
            work.wait()
        self._complete, self._works, self._waiting = set(), [], deque(self._buckets)

    def _start(self, ranges: list[range]) -> None:
        size = self._partition
        for place in ranges:
            for owner in range(place.start // size, -(-place.stop // size)):
                part = self._flat[max(place.start, owner * size) : min(place.stop, (owner + 1) * size)]
                self._works.append(dist.reduce(part, group=self._group, group_dst=owner, async_op=True))


def _merge(ranges: list[range], earlier: range) -> None:
    for index, later in enumerate(ranges):
        if later.start == earlier.stop:
            ranges[index] = range(earlier.start, later.stop)
            return
    ranges.append(earlier)
