"""Maps parameters to a data rank's flat fp32 ZeRO partition, which holds at most one range of each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from mtnlg.model.linear import ModelContext
from mtnlg.parallel.groups import TensorGroup
from mtnlg.parallel.sharding import ShardSlice
from mtnlg_train.parallel.master_weights import FlatState


@dataclass(frozen=True)
class ParamFragment:
    """The elements of one flattened parameter that this data rank updates, and where they lie in its flat state."""

    elements: range
    offset: int


@dataclass(frozen=True)
class FlatRange:
    """The part of a fragment that lies in one slice of the shard, from that slice's element `first` on."""

    name: str
    shard_slice: ShardSlice
    first: int
    flat: slice


class FlatPartition:
    def __init__(self, model_ctx: ModelContext, fragments: dict[str, ParamFragment], data_group: TensorGroup) -> None:
        self._model_ctx, self._fragments, self._group = model_ctx, fragments, data_group

    def holds(self, name: str) -> bool:
        return bool(self._fragments[name].elements)

    def flat_ranges(self) -> Iterator[FlatRange]:
        for name, fragment in self._fragments.items():
            shard = self._model_ctx.shard(name)
            row = math.prod(shard.shape[1:])
            for part in shard.slices:  # Only rows are ever fused, so each slice is contiguous.
                begin, end = part.local[0].start * row, part.local[0].stop * row
                start, stop = max(begin, fragment.elements.start), min(end, fragment.elements.stop)
                if start < stop:
                    shift = fragment.offset - fragment.elements.start
                    yield FlatRange(name, part, start - begin, slice(start + shift, stop + shift))

    def read(self, name: str, flat: FlatState) -> torch.Tensor:
        """This tensor rank's shard of `name`, from every data rank's `flat`. They must all call this together."""
        shape, elements = self._model_ctx.shard(name).shape, self._fragments[name].elements
        if self._group.size == 1:
            return flat[self._flat_slice(name)].view(shape)
        whole = torch.zeros(math.prod(shape), device=self._model_ctx.device)
        whole[elements.start : elements.stop] = flat[self._flat_slice(name)]
        self._group.all_reduce(whole.view(torch.int32))  # As integers, every bit survives, even of -0.0.
        return whole.view(shape)

    def write(self, name: str, flat: FlatState, shard: torch.Tensor) -> None:
        elements = self._fragments[name].elements
        flat[self._flat_slice(name)] = shard.flatten()[elements.start : elements.stop]

    def _flat_slice(self, name: str) -> slice:
        fragment = self._fragments[name]
        return slice(fragment.offset, fragment.offset + len(fragment.elements))
