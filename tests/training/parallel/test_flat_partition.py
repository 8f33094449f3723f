"""A data rank reads only its own rows."""

import math
from types import SimpleNamespace

import pytest
import torch

from mtnlg.config import ModelConfig
from mtnlg.model.linear import ModelContext
from mtnlg.parallel import regions
from mtnlg.weights.base import WEIGHT, InitialWeights
from mtnlg_train.parallel import flat_partition
from mtnlg_train.parallel.flat_partition import FlatPartition, ParamFragment

CONFIG = ModelConfig(family="llama", layers=1, hidden=12, heads=6, kv_heads=3, ffn=50, context=8, vocab=101)


class Counted(InitialWeights):
    elements = 0

    def _fill(self, entry, state, region, out):
        self.elements += regions.volume(region)
        super()._fill(entry, state, region, out)


@pytest.mark.parametrize("name", ["blocks.0.qkv.weight", "blocks.0.mlp_down.weight", "head.norm.weight"])
def test_seven_data_ranks_read_a_shard_about_once_between_them(name, monkeypatch):
    monkeypatch.setattr(flat_partition, "CHUNK_ELEMENTS", 30)
    model_ctx, weights = ModelContext(CONFIG, SimpleNamespace(size=2, rank=1)), Counted(CONFIG, 1)
    shard = torch.empty(model_ctx.shard(name).shape)
    InitialWeights(CONFIG, 1).read_shard(name, 2, 1, shard)
    size = math.ceil(shard.numel() / 7)
    for rank in range(7):
        elements, flat = range(shard.numel())[rank * size : (rank + 1) * size], torch.full((size + 5,), 7.0)
        FlatPartition(model_ctx, {name: ParamFragment(elements, 3)}, None).load(flat, weights, WEIGHT)
        assert torch.equal(flat[3 : 3 + len(elements)], shard.flatten()[elements.start : elements.stop])
        assert (flat == 7).sum() == len(flat) - len(elements)
    assert weights.elements <= shard.numel() + 6 * shard[0].numel()  # Two ranks may share a row.
