import math
import random

import pytest
import torch

from mtnlg.checkpoint.writer import owned_slices
from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.parallel import regions
from mtnlg.parallel.layout import ParallelLayout, heads_of, stage_of
from mtnlg.parallel.sharding import parameter_count, shard_of, sharding_table, stored_params
from mtnlg.presets import PRESETS
from mtnlg.weights.base import InitialWeights


def random_config(seed):
    rng = random.Random(seed)
    kv_heads = rng.randint(1, 4)
    return ModelConfig(
        family=rng.choice(["gpt", "llama"]),
        layers=rng.randint(1, 4),
        hidden=rng.randint(3, 9),
        heads=kv_heads * rng.randint(1, 3),
        kv_heads=kv_heads,
        head_size=rng.choice([2, 4]),
        ffn=rng.randint(12, 31),
        vocab=rng.randint(12, 101),
        context=5,
        tied_head=rng.random() < 0.5,
        qkv_bias=rng.random() < 0.5,
    )


@pytest.mark.parametrize("seed", range(30))
def test_every_layout_saves_each_element_exactly_once(seed):
    config = random_config(seed)
    for tp in range(1, config.heads + 1):
        for pp in range(1, config.layers + 1):
            layout = ParallelLayout(tp, pp)
            assert layout.errors(config) == []
            counts = {spec.name: torch.zeros(spec.shape).numpy() for spec in stored_params(config)}
            for rank in range(tp * pp):
                for name, item in owned_slices(config, layout, rank % tp, rank // tp):
                    assert regions.intersect(item.region, regions.whole(counts[name].shape)) == item.region
                    counts[name][regions.index(item.region)] += 1
            assert [name for name, count in counts.items() if (count != 1).any()] == [], layout


@pytest.mark.parametrize("seed", range(30))
def test_a_ranks_slices_fill_its_own_tensor(seed):
    config = random_config(seed)
    for tp in range(1, config.heads + 1):
        for rank in range(tp):
            for spec in sharding_table(config).values():
                shard = shard_of(config, spec, tp, rank)
                assert regions.coverage_error(shard.shape, [item.local for item in shard.slices]) is None
                assert all(regions.shape_of(item.local) == regions.shape_of(item.region) for item in shard.slices)


def test_every_rank_has_query_heads_and_the_kv_heads_that_they_use():
    for heads in range(1, 41):
        for kv_heads in (count for count in range(1, heads + 1) if heads % count == 0):
            config = ModelConfig(
                family="llama", layers=1, hidden=2 * heads, heads=heads, kv_heads=kv_heads, context=8, vocab=64
            )
            for tp in range(1, heads + 1):
                ranks = [heads_of(config, tp, rank) for rank in range(tp)]
                assert [head for rank in ranks for head in rank.query] == list(range(heads))
                assert [head for rank in ranks if rank.owns_kv for head in rank.kv] == list(range(kv_heads))
                for rank in ranks:
                    assert rank.query and len(rank.query) % len(rank.kv) == 0
                    # A rank's attention pairs its heads by their local order.
                    paired = [rank.kv[i // (len(rank.query) // len(rank.kv))] for i in range(len(rank.query))]
                    assert paired == [head // (heads // kv_heads) for head in rank.query]


def test_stages_hold_every_layer_in_order_and_differ_by_one_at_most():
    config = PRESETS["mt-nlg-530b"]
    for pp in range(1, config.layers + 1):
        blocks = [stage_of(config, pp, index).layers for index in range(pp)]
        assert [layer for stage in blocks for layer in stage] == list(range(config.layers))
        assert {len(stage) for stage in blocks} <= {config.layers // pp, config.layers // pp + 1}


def test_a_layout_that_is_too_large_reports_both_limits():
    with pytest.raises(MtnlgError, match=r"tp=13 .* 12 heads.*pp=13 .* 12 layers"):
        ParallelLayout(13, 13).check(PRESETS["gpt2-124m"])


# Billions of parameters as published: (layers, hidden, heads).
PUBLISHED = {
    "0.124": (12, 768, 12),
    "1.2": (40, 1536, 16),
    "2.5": (54, 1920, 20),
    "4.2": (64, 2304, 24),
    "8.3": (72, 3072, 32),
    "17": (78, 4256, 28),
    "174.6": (96, 12288, 96),
    "530": (105, 20480, 128),
    "1.7": (24, 2304, 24),
    "3.6": (30, 3072, 32),
    "7.5": (36, 4096, 32),
    "18.4": (40, 6144, 48),
    "22": (48, 6144, 64),
    "39.1": (48, 8192, 64),
    "76.1": (60, 10240, 80),
    "145.6": (80, 12288, 96),
    "310.1": (96, 16384, 128),
    "529.6": (105, 20480, 128),
    "1008": (128, 25600, 160),
}


@pytest.mark.parametrize("billions", PUBLISHED)
def test_each_published_size_has_a_preset_of_that_size(billions):
    presets = [x for x in PRESETS.values() if (x.layers, x.hidden, x.heads) == PUBLISHED[billions] and not x.is_encoder]
    assert presets
    for config in presets:
        layers, hidden = config.layers, config.hidden
        formula = 12 * layers * hidden**2 + 13 * layers * hidden + (config.vocab + config.context) * hidden
        assert parameter_count(config) == formula + 2 * hidden  # The formula leaves out the final norm.
        assert f"{parameter_count(config) / 1e9:.{len(billions.partition('.')[2])}f}" == billions


def test_the_head_count_of_megatrons_accuracy_runs_leaves_the_size_unchanged():
    config = PRESETS["megatron-8.3b-24-heads"]
    assert (config.heads, config.head_size) == (24, 128)
    assert parameter_count(config) == parameter_count(PRESETS["megatron-8.3b"])


@pytest.mark.parametrize("tp", [2, 3, 6])
def test_initial_weights_do_not_depend_on_the_layout(tp):
    config = ModelConfig(family="llama", layers=1, hidden=300, heads=6, kv_heads=2, ffn=270, context=8, vocab=515)
    for name, spec in sharding_table(config).items():
        whole = InitialWeights(config, seed=3).read(name)
        for rank in range(tp):
            shard = shard_of(config, spec, tp, rank)
            mine = torch.full(shard.shape, math.nan)
            InitialWeights(config, seed=3).read_shard(name, tp, rank, mine)
            expected = torch.cat([whole[regions.index(item.region)] for item in shard.slices], spec.axis or 0)
            assert torch.equal(mine, expected), (name, rank)


def test_initial_weights_have_the_stated_spread_and_never_repeat():
    config = ModelConfig(family="gpt", layers=2, hidden=512, heads=4, context=256, vocab=600, init_std=0.05)
    weights, corners = InitialWeights(config, seed=1), []
    for spec in stored_params(config):
        values = weights.read(spec.name)
        if values.ndim == 1:
            assert (values == float(spec.name.endswith("norm.weight"))).all(), spec.name
            continue
        std = 0.05 / math.sqrt(2 * 2) if spec.name.endswith(("attention_output.weight", "mlp_down.weight")) else 0.05
        assert values.std().item() == pytest.approx(std, rel=0.01), spec.name
        assert abs(values.mean()) < 5 * std / math.sqrt(values.numel()), spec.name
        corners += [values[0, 0].item(), values[0, 256].item(), InitialWeights(config, 2).read(spec.name)[0, 0].item()]
    assert len(set(corners)) == len(corners)
