"""What a step asks of a GPU, at real widths on `meta`."""

import weakref
from collections import Counter, deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from mtnlg.parallel.layout import heads_of
from mtnlg_serve.backends.base import EncoderForwardBatch, ForwardBatch, ScheduledSeq
from mtnlg_serve.backends.cuda.tiling import Tiler
from mtnlg_serve.executor.memory_budget import _step_bytes
from mtnlg_serve.settings import Settings
from support.meta_backend import MODELS, cuda_backend_on_meta
from support.meta_device import MetaDevice

DECODE, MIXED, LARGE = [(500, 1)], [(700, 1)] * 40 + [(100, 600)], [(700, 1)] * 40 + [(0, 1000)] * 8


def run(backend, config, runs):
    """Each run is (tokens in the cache, new tokens)."""
    lengths = [min(length, 512) if config.is_encoder else length for _, length in runs]
    tokens, rows = [1] * sum(lengths), (np.cumsum(lengths) - 1).tolist()
    if config.is_encoder:
        return backend.read(EncoderForwardBatch(tokens, tokens, lengths, rows))
    return backend.forward(ForwardBatch(tokens, [ScheduledSeq(*each, range(64)) for each in runs], rows)).values


# The most launches for a layer of one stream. A Llama's are four matmuls, two norms, RoPE, the cache write, attention,
# the merge of its splits, and the activation.
@pytest.mark.parametrize(
    ("name", "options", "budget"),
    [
        ("llama-8b", {}, 11),
        ("llama-8b", {"quantize": "int4", "tp": 8}, 13),
        ("turing-nlg", {"dtype": "fp16", "quantize": "int8", "tp": 4}, 12),
        ("bloom", {}, 10),
        ("gemma", {}, 15),
        ("olmo", {"tp": 2}, 25),
        ("experts", {}, 15),
        ("experts", {"quantize": "int4", "tp": 2}, 17),
        ("bert", {}, 8),
    ],
    ids=str,
)
def test_a_step_stays_on_the_device_and_a_layer_within_its_launches(name, options, budget):
    launches = []
    for layers in (2, 3):
        config = MODELS[name].model_copy(update={"layers": layers})
        with MetaDevice() as device:
            backend = cuda_backend_on_meta(config, **options)
            assert not device.mixed
            for runs in (LARGE, MIXED, DECODE)[2 * (layers == 3) :]:
                device.reset()
                assert run(backend, config, runs).dtype == torch.float32
                assert device.mixed + device.blocking_copies + device.waits + device.unaligned == []
        launches.append(device.launches)
    assert (launches[1] - launches[0]).total() == budget, launches[1] - launches[0]


def test_logits_are_made_and_kept_only_for_the_rows_that_need_them(monkeypatch):
    config, rows, mm = MODELS["llama-8b"], [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda x, *rest, **options: rows.append(len(x)) or mm(x, *rest, **options))
    with MetaDevice():
        backend = cuda_backend_on_meta(config)
        for runs in ([(0, 200)], LARGE):
            run(backend, config, runs)
    assert rows == [256, 16, 48] and len(backend._outputs) == 256  # The first is the warm-up's.


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_meta and not (func.is_view or func._schema.is_mutable):
            self.sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize(
    ("name", "quantize", "tp"), [("llama-8b", "int4", 1), ("experts", None, 4), ("gemma", None, 2)]
)
def test_the_memory_budget_holds_the_largest_step_and_not_much_more(name, quantize, tp):
    config = MODELS[name]
    with MetaDevice() as device:
        backend = cuda_backend_on_meta(config, quantize=quantize, tp=tp)
        device.triton_launches = deque(maxlen=0)  # They would keep their tensors.
        with PeakMemory() as memory:
            run(backend, config, [(700, 1)] * 248 + [(0, 993)] * 8)
    budget = _step_bytes([config], Settings(tp=tp, quantize=quantize, step_tokens=8192), "bf16")
    assert memory.peak < budget < 3 * memory.peak


def plan(runs, rows, name="llama-8b", tp=1):
    tiler = Tiler(1 << 17, heads_of(MODELS[name], tp, 0), 8192)
    shape, tiles = tiler.plan(*np.array(runs).T, rows)
    return shape in tiler.buckets, shape, tiles


@pytest.mark.parametrize(
    ("runs", "has_graph", "tokens", "rows", "tile_rows", "splits"),
    [
        ([(100_000, 1)], True, 1, 1, 16, 64),
        ([(1000, 1)] * 256, True, 256, 256, 16, 1),
        ([(1000, 1)] * 255 + [(100_000, 1)], True, 256, 256, 16, 19),
        ([(0, 200)], True, 256, 16, 64, 2),
        ([(100_000, 1)] + [(900, 1)] * 99 + [(0, 900)], True, 1024, 256, 64, 30),
        ([(100_000, 1), (0, 2000)], False, 2001, 2, 64, 29),
        ([(1000, 1)] * 300, False, 300, 300, 16, 1),
    ],
    ids=["one stream", "decodes", "a long one among them", "prompt", "mixed", "large", "many decodes"],
)
def test_a_step_gets_the_graph_tiles_and_splits_that_suit_it(runs, has_graph, tokens, rows, tile_rows, splits):
    found, shape, tiles = plan(runs, len(runs))
    assert (found, shape.tokens, shape.rows, shape.tile_rows) == (has_graph, tokens, rows, tile_rows)
    assert tiles.split_counts.max() == splits


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 9000), st.sampled_from([1, 1, 1, 2, 17, 100])), min_size=1, max_size=60),
    st.integers(0, 1),
    st.sampled_from([("llama-8b", 1), ("llama-8b", 8), ("turing-nlg", 1)]),
)
def test_any_step_fits_its_shape_and_each_token_is_in_each_of_its_splits_once(runs, has_rows, model):
    _, shape, tiles = plan(runs, has_rows * len(runs), *model)
    assert len(tiles.seqs) <= shape.tiles and (tiles.split_counts[shape.split_tiles :] == 1).all()
    covered = Counter()
    for start, length, number, count in zip(*tiles[1:], strict=True):
        covered.update(dict.fromkeys(range(start, start + length), (2 * number + 1) / count**2))
    assert covered == pytest.approx(dict.fromkeys(range(sum(length for _, length in runs)), 1))
