import math
import mmap
from typing import get_args

import pytest
import torch
from torch.nn import functional

from mtnlg.config import ActivationName, ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.model.attention import AttentionSpec, causal_mask
from mtnlg.model.ops import NormSpec, Ops
from mtnlg.model.rope import apply_rope
from mtnlg.parallel.layout import heads_of
from mtnlg.weights.base import InitialWeights
from mtnlg.weights.quantization import QuantizedShard
from mtnlg_serve.backends.base import KV_BLOCK_SIZE, BackendOptions, ForwardBatch, MassQuery, SampleQuery, ScheduledSeq
from mtnlg_serve.backends.cuda.input_buffers import BufferedBatch, InputBuffers
from mtnlg_serve.backends.cuda.kernels import activation, norm, rope_and_cache, sampling
from mtnlg_serve.backends.cuda.logits import CudaLogits
from mtnlg_serve.backends.reference.logits import TorchLogits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on the NaNs that the tests plant.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "views of fused qkv", "strided features"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rotary_size"),
    [(4, 4, 16, 16), (9, 3, 24, 24), (3, 1, 20, 6)],
    ids=["full", "odd heads in two programs", "partial"],
)
def test_rope_matches_apply_rope_and_leaves_its_inputs(
    device, nan_in_new_memory, heads, kv_heads, size, rotary_size, layout, dtype
):
    generator, counts = torch.Generator().manual_seed(0), [heads, kv_heads, kv_heads]
    qkv = torch.randn(5, sum(counts), size, generator=generator).to(device, dtype)
    query, key, _ = qkv.split(counts, 1)
    if layout == "contiguous":
        query, key = query.contiguous(), key.contiguous()
    elif layout == "strided features":  # Each of the query's strides differs from the key's.
        query, key = query.mT.contiguous().mT, key.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    angles, positions = 7 * torch.rand(40, rotary_size // 2, generator=generator), torch.tensor([39, 0, 7, 7, 1])
    cos_sin, before = torch.cat([angles.cos(), angles.sin()], 1), (query.clone(), key.clone())
    found = rope_and_cache.rope(query, key, positions.to(device), cos_sin.to(device))
    expected = [apply_rope(x.cpu(), angles[positions].cos(), angles[positions].sin()) for x in before]
    torch.testing.assert_close([x.cpu() for x in found], expected)
    torch.testing.assert_close((query, key), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("spec", [NormSpec(1e-5, True), NormSpec(0.1, False), NormSpec(1e-6, False, True)], ids=str)
def test_norms_match_torch_after_a_residual_add_and_on_strided_heads(device, nan_in_new_memory, spec, dtype):
    values = (torch.randn(4, 5, 330, generator=torch.Generator().manual_seed(0)) + 2).to(device, dtype)
    residual, branch, weight, bias = 300 * values[0], values[1], values[2, 0], values[3, 0] if spec.centred else None
    expected = residual + branch, Ops().norm(residual + branch, weight, bias, spec)  # Its squares are beyond fp16.
    torch.testing.assert_close(norm.add_and_norm(residual, branch, weight, bias, spec), expected)
    heads = values[0].view(5, 11, 30)[:, 2:9]
    torch.testing.assert_close(norm.norm(heads, weight[:30], None, spec), Ops().norm(heads, weight[:30], None, spec))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", get_args(ActivationName))
def test_activations_match_torch(device, nan_in_new_memory, kind, gated):
    inputs = 3 * torch.randn(7, 302, generator=torch.Generator().manual_seed(0))
    inputs[0, :3] = torch.tensor([-200, 200, math.nan])
    found = activation.activate(inputs.to(device), kind, gated).cpu()
    torch.testing.assert_close(found, Ops().activation(inputs, kind, gated), equal_nan=True)


def check_attention(device, spec, dtype, runs, cache, blocks):
    """Each run is (tokens in the cache, new tokens). Gives the shape that the step ran in, and its most splits."""
    sizes = {"heads": spec.heads, "kv_heads": spec.kv_heads, "head_size": spec.head_size}
    config = ModelConfig(family="llama", layers=1, hidden=8, context=512, vocab=9, **sizes)
    generator, seqs, fresh, expected = torch.Generator().manual_seed(0), [], [], []
    for start, length in runs:
        end, counts = start + length, [spec.heads, spec.kv_heads, spec.kv_heads]
        qkv = torch.randn(end, sum(counts), spec.head_size, generator=generator).to(dtype)
        query, key, value = qkv.split(counts, 1)
        seqs.append(ScheduledSeq(start, length, [blocks.pop() for _ in range(0, end, KV_BLOCK_SIZE)]))
        for position in range(start):
            block = seqs[-1].block_table[position // KV_BLOCK_SIZE]
            cache[0, :, block, :, position % KV_BLOCK_SIZE] = torch.stack([key[position], value[position]])
        mask = causal_mask(torch.arange(start, end), torch.arange(end), spec.window)
        if spec.alibi_slopes:
            bias = torch.tensor(spec.alibi_slopes)[:, None, None].double() * torch.arange(end)  # As BLOOM has it.
            mask = bias.where(mask, -math.inf)
        heads = (x.double().transpose(0, 1) for x in (query[start:], key, value))
        output = functional.scaled_dot_product_attention(*heads, mask, scale=spec.scale, enable_gqa=True)
        expected.append(output.transpose(0, 1))
        fresh.append(qkv[start:])
    qkv = torch.cat(fresh)
    buffers = InputBuffers(config, heads_of(config, 1, 0), BackendOptions("fp32", None, 1, (), 24, 300), device)
    shape = buffers.write(ForwardBatch([0] * len(qkv), seqs, []))
    padded = functional.pad(qkv, (0, 0, 0, 0, 0, shape.tokens - len(qkv)), value=math.nan).to(device)
    found = BufferedBatch(buffers, shape, cache, {0: (0, 0)}).attend(spec, *padded.split(counts, 1))[: len(qkv)]
    torch.testing.assert_close(found.cpu().double(), torch.cat(expected), rtol=0, atol=TOLERANCE[dtype])
    return shape, int(buffers.tiles(shape, 0).split_counts.max())


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "slopes", "dtype", "runs", "tile_rows", "splits"),
    [
        (2, 2, 152, None, (), torch.float32, [(270, 1), (0, 1), (15, 1)], 16, 3),
        (1, 1, 160, None, (), torch.bfloat16, [(140, 1), (3, 18)], 64, 2),
        (6, 2, 12, 20, (), torch.float16, [(130, 1), (58, 6)], 16, 2),
        (20, 1, 64, None, (), torch.float32, [(66, 2)], 32, 1),
        (3, 1, 96, 70, (), torch.float32, [(5, 200), (17, 1), (0, 60)], 64, 2),
        (4, 2, 24, None, (0.5, 0.25, 0.01, 0.125), torch.float32, [(120, 19), (40, 1)], 64, 2),
    ],
    ids=["turing-nlg decode", "mt-nlg mixed", "window", "large group", "prompts", "alibi"],
)
def test_attention_matches_torch_and_ignores_unwritten_slots(
    device, nan_in_new_memory, monkeypatch, heads, kv_heads, size, window, slopes, dtype, runs, tile_rows, splits
):
    monkeypatch.setattr("mtnlg_serve.backends.cuda.tiling.BUSY_PROGRAMS", 32)  # The interpreter runs every program.
    cache = torch.full((1, 2, 24, kv_heads, KV_BLOCK_SIZE, size), math.nan, dtype=dtype, device=device)
    blocks = torch.randperm(24, generator=torch.Generator().manual_seed(1)).tolist()
    spec = AttentionSpec(0, heads, kv_heads, size, size**-0.5, window, 0, slopes)
    shape, most_splits = check_attention(device, spec, dtype, runs, cache, blocks)
    assert (shape.tile_rows, most_splits) == (tile_rows, splits)
    assert (~cache.isnan()).sum() == 2 * sum(map(sum, runs)) * kv_heads * size  # Padding wrote nothing.


def test_attention_reaches_blocks_beyond_32_bit_offsets(device):
    count = 2**31 // (KV_BLOCK_SIZE * 16) + 2
    if device.type == "cpu":  # Only the OS pages that are touched take memory.
        no_reserve = 0x4000
        memory = mmap.mmap(-1, count * KV_BLOCK_SIZE * 16 * 4, mmap.MAP_PRIVATE | no_reserve)
        cache = torch.frombuffer(memory, dtype=torch.float16).view(1, 2, count, 1, KV_BLOCK_SIZE, 16)
    else:
        cache = torch.empty(1, 2, count, 1, KV_BLOCK_SIZE, 16, dtype=torch.float16, device=device)
    check_attention(
        device, AttentionSpec(0, 1, 1, 16, 0.25, None), torch.float16, [(14, 4)], cache, [count - 1, count - 2]
    )


def test_weights_that_are_not_finite_are_not_quantized():
    class Poisoned(InitialWeights):
        def _fill(self, spec, state, region, out):
            out.fill_(math.nan)

    weights = Poisoned(ModelConfig(family="gpt", layers=1, hidden=8, heads=1, context=8, vocab=9), 0)
    with pytest.raises(MtnlgError, match=r"blocks\.0\.qkv\.weight holds NaN"):
        list(QuantizedShard(weights, "blocks.0.qkv.weight", 1, 0, "int8").chunks())


def test_sampling_matches_torch_with_ties_masks_and_broken_rows(device, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK", 2048)
    ids, values = range(70_000, 75_000), 3 * torch.randn(5, 5000, generator=torch.Generator().manual_seed(0))
    values[1, [4100, 7, 2055]] = 50
    values[2, ::2] = values[3] = -math.inf
    values[4, 9] = math.nan
    ours, theirs = CudaLogits(values.to(device), ids), TorchLogits(values, ids)
    sample_queries = [
        SampleQuery(row, temperature, 0xFEDC_BA98_8765_4321 + row, -math.inf)
        for row in range(5)
        for temperature in (0, 0.7)
    ]
    sample_queries += [SampleQuery(0, 100.0, key << 31, floor) for key, floor in enumerate([-math.inf, 0.0, 8.0, 99.0])]
    found, expected = ours.best(sample_queries), theirs.best(sample_queries)
    assert [best[1:] for best in found] == [best[1:] for best in expected]
    assert [best.score for best in found] == pytest.approx([best.score for best in expected], abs=1e-5, rel=1e-6)
    mass_queries = [
        MassQuery(row, 0.7, threshold) for row in range(4) for threshold in (values[row, 1].item(), math.inf)
    ]
    torch.testing.assert_close(
        torch.tensor(ours.mass(mass_queries)), torch.tensor(theirs.mass(mass_queries)), rtol=1e-4, atol=1e-6
    )
    assert math.isnan(ours.mass([MassQuery(4, 1.0, 0.0)])[0].total)
    with pytest.raises(IndexError):
        ours.best([SampleQuery(5, 0, 0, 0)])
