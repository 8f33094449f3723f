"""A decoder's attention over contexts of several chunks, in each format of the KV cache."""

import pytest
import torch

from mtnlg.config import ModelConfig
from mtnlg_serve.backends.base import BackendOptions, ForwardBatch, RankInfo, ScheduledSeq
from mtnlg_serve.backends.cpu.backend import CpuBackend
from support.cpu_models import SHAPES, RandomModel, random_tokens, relative_error, scattered_logits, whole_logits

LENGTH = 530
_LONG = {"family": "llama", "layers": 2, "context": LENGTH, "vocab": 131, "hidden": 64, "ffn": 64}
LONG_SHAPES = {
    "no groups": ModelConfig(heads=2, head_size=32, **_LONG),
    "one large group": ModelConfig(heads=13, kv_heads=1, head_size=10, **_LONG),
    "wide window": ModelConfig(heads=3, kv_heads=1, head_size=80, window=150, **_LONG),
}
# Each cache's dtype, quantize and cache_dtype, and the error of its logits. Quantized weights may get an int16 one.
CACHES = {
    "fp32": (("fp32", None, None), 2e-6),
    "bf16": (("bf16", None, None), 0.01),
    "16 bits": (("bf16", "int8", None), 0.045),
    "int8": (("fp32", None, "int8"), 0.025),
}


def load(model, variant, cache, threads=1):
    dtype, quantize, cache_dtype = CACHES[cache][0]
    return CpuBackend(model, BackendOptions(dtype, quantize, threads, (), 64, LENGTH, variant, cache_dtype), RankInfo())


def error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("shape", LONG_SHAPES)
def test_a_long_prompt_matches_torch_and_has_the_same_bits_however_it_is_chunked(variant, shape, cache):
    model, sequences = RandomModel(LONG_SHAPES[shape], exact_in="bf16"), [random_tokens(LENGTH), random_tokens(130, 1)]
    alone = load(model, variant, cache)
    expected = [whole_logits(alone, tokens) for tokens in sequences]
    assert error(expected[0], model.torch_logits(sequences[0])) < CACHES[cache][1]
    found = scattered_logits(load(model, variant, cache, threads=2), sequences, seed=shape)
    assert [place for place, row in found.items() if not torch.equal(row, expected[place[0]][place[1]])] == []


@pytest.mark.parametrize("shape", SHAPES)
def test_an_int8_cache_matches_torch_at_awkward_head_sizes(variant, shape):
    model, tokens = RandomModel(SHAPES[shape]), random_tokens(151)
    assert relative_error(whole_logits(load(model, variant, "int8"), tokens), model.torch_logits(tokens)) < 0.06


@pytest.mark.parametrize("cache", CACHES)
def test_a_nan_stays_out_of_the_earlier_blocks_which_other_prompts_share(variant, cache):
    model, tokens = RandomModel(SHAPES["gpt"]), random_tokens(40)
    model.tensors["embedding.positions.weight"][20, 3] = torch.nan
    backend = load(model, variant, cache)
    clean, spoilt = whole_logits(backend, tokens[:18]), whole_logits(backend, tokens)
    assert spoilt[20:].isnan().all()
    again = backend.forward(ForwardBatch(tokens[16:18], [ScheduledSeq(16, 2, [0, 1])], range(2)))
    assert torch.equal(again.values, clean[16:])
