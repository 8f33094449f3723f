"""MPNet's relative bias: a trained number for each head and each bucket of distances, added to attention's scores."""

from __future__ import annotations

from functools import cache

import torch
from torch.nn import functional

from mtnlg.parallel.sharding import RELATIVE_BIAS, RELATIVE_BUCKETS, shard_of
from mtnlg.weights.base import Weights

_ONE_WAY, _EXACT = RELATIVE_BUCKETS // 2, RELATIVE_BUCKETS // 4


def bias_by_distance(weight: torch.Tensor, context: int) -> torch.Tensor:
    """fp32 [heads, 2 * context - 1], from [buckets, heads]. Its index is query - key + context - 1."""
    return functional.embedding(_buckets(context, weight.device), weight.float()).T.contiguous()


def bias_matrix(bias: torch.Tensor, length: int) -> torch.Tensor:
    """[1, heads, queries, keys]. Indexing would do too, but its gradient is summed in no fixed order."""
    middle = bias.shape[1] // 2
    return bias[None, :, middle - length + 1 : middle + length].unfold(2, length, 1).flip(3)


def read_bias(weights: Weights, tp: int, rank: int) -> torch.Tensor | None:
    """A tensor rank's `bias_by_distance`, for a back end that does not run the model's own modules."""
    config = weights.config
    if not config.relative_bias:
        return None
    (own,) = shard_of(config, weights.table[RELATIVE_BIAS], tp, rank).slices
    return bias_by_distance(weights.read(RELATIVE_BIAS, own.region), config.context)


@cache  # A CUDA graph keeps reading it.
def _buckets(context: int, device: torch.device) -> torch.Tensor:
    """Short distances have a bucket each, and longer ones two for each doubling. Later keys have the second half."""

    def bucket(distance: int) -> int:
        far = _EXACT + (distance**2 // _EXACT**2).bit_length() - 1
        return abs(distance) if abs(distance) < _EXACT else min(far, _ONE_WAY - 1)

    with torch.inference_mode(False):  # Training may use it later.
        return torch.tensor([bucket(x) + _ONE_WAY * (x < 0) for x in range(1 - context, context)], device=device)
