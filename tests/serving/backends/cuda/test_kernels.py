import math
import mmap

import pytest
import torch
from torch.nn import functional

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.model.attention import AttentionSpec, causal_mask
from mtnlg.model.rope import apply_rope
from mtnlg.parallel.layout import heads_of
from mtnlg.weights.base import InitialWeights
from mtnlg.weights.quantization import QuantizedShard
from mtnlg_serve.backends.base import KV_BLOCK_SIZE, BackendOptions, ForwardBatch, MassQuery, SampleQuery, ScheduledSeq
from mtnlg_serve.backends.cuda.input_buffers import BufferedBatch, InputBuffers
from mtnlg_serve.backends.cuda.kernels import matmul, rope_and_cache, sampling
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


def check_attention(device, spec, dtype, runs, cache, blocks):
    """Each run is (tokens in the cache, new tokens). Gives the shape that the step ran in."""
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
    return shape


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "dtype", "runs", "splits"),
    [
        (2, 2, 152, None, torch.float32, [(70, 1), (0, 1), (15, 1)], 4),
        (1, 1, 160, None, torch.bfloat16, [(140, 1), (3, 18)], 4),
        (6, 2, 12, 20, torch.float16, [(130, 1), (58, 6)], 4),
        (20, 1, 64, None, torch.float32, [(66, 2)], 4),
        (3, 1, 96, 70, torch.float32, [(5, 200), (17, 1), (0, 60)], 1),
    ],
    ids=["turing-nlg decode", "mt-nlg mixed", "window", "large group", "eager prompts"],
)
def test_attention_matches_torch_and_ignores_unwritten_slots(
    device, heads, kv_heads, size, window, dtype, runs, splits
):
    cache = torch.full((1, 2, 24, kv_heads, KV_BLOCK_SIZE, size), math.nan, dtype=dtype, device=device)
    blocks = torch.randperm(24, generator=torch.Generator().manual_seed(1)).tolist()
    shape = check_attention(
        device, AttentionSpec(0, heads, kv_heads, size, size**-0.5, window), dtype, runs, cache, blocks
    )
    assert shape.splits == splits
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


@pytest.mark.parametrize(
    ("kind", "dtype", "tokens"),
    [
        ("int8", torch.float32, 3),
        ("int4", torch.float32, 17),
        ("int8", torch.bfloat16, 130),
        ("int4", torch.float16, 70),
    ],
)
def test_quantized_matmuls_are_near_the_exact_one_and_alike_in_any_layout(device, kind, dtype, tokens):
    weights = InitialWeights(ModelConfig(family="gpt", layers=1, hidden=40, heads=4, ffn=300, context=8, vocab=9), 0)
    name, generator = "blocks.0.mlp_down.weight", torch.Generator().manual_seed(0)
    inputs, bias = torch.randn(tokens, 300, generator=generator).to(dtype), torch.randn(40, generator=generator)
    (whole,) = QuantizedShard(weights, name, 1, 0, kind).chunks(device)
    rounded = (
        (whole.values.unflatten(1, (whole.scales.shape[1], -1)) * whole.scales[:, :, None]).flatten(1)[:, :300].cpu()
    )
    exact = weights.read(name)
    assert (rounded - exact).norm() / exact.norm() < {"int8": 0.01, "int4": 0.12}[kind]
    found = 0
    for rank, part in enumerate(inputs.to(device).chunk(2, dim=1)):  # The second starts inside an int4 group.
        matrix = matmul.pack(QuantizedShard(weights, name, 2, rank, kind), device)
        found += matmul.matmul(part, matrix, bias.to(device) if rank else None, torch.float32).cpu()
    torch.testing.assert_close(found, inputs.float() @ rounded.T + bias, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("name", ["blocks.0.qkv.weight", "blocks.0.mlp_down.weight"])
def test_a_matrix_is_quantized_slice_by_slice_to_the_same_bits(kind, name, monkeypatch):
    weights = InitialWeights(ModelConfig(family="gpt", layers=1, hidden=80, heads=4, ffn=300, context=8, vocab=9), 0)
    shard, cpu, sizes, read = QuantizedShard(weights, name, 2, 1, kind), torch.device("cpu"), [], weights.read
    whole = matmul.pack(shard, cpu)

    def counted_read(*args):
        sizes.append((box := read(*args)).numel())
        return box

    monkeypatch.setattr("mtnlg.weights.quantization.CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(weights, "read", counted_read)
    torch.testing.assert_close(matmul.pack(shard, cpu), whole, rtol=0, atol=0)
    assert max(sizes) <= 1000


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
