"""Quantized matmuls, and mixtures of experts."""

import ctypes
import math
import mmap
import re

import numpy as np
import pytest
import torch

from mtnlg.config import ModelConfig
from mtnlg.model import experts as plain
from mtnlg.model.experts import ExpertsSpec
from mtnlg.weights.base import InitialWeights
from mtnlg.weights.quantization import QuantizedShard
from mtnlg_serve.backends.cuda.kernels import experts, matmul
from mtnlg_serve.backends.cuda.kernels.packed_weights import Matrix, dequantize, pack, unpacking_ptx

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on the NaNs that the tests plant.


def packed(weights, name, kind, device, tp=1, rank=0):
    shard = QuantizedShard(weights, name, tp, rank, kind)
    return pack(shard, shard.chunks(device), device)


def rounded(weights, name, kind):
    (whole,) = QuantizedShard(weights, name, 1, 0, kind).chunks()
    grouped = whole.values.unflatten(1, (whole.scales.shape[1], -1))
    return (grouped * whole.scales[:, :, None]).flatten(1)[:, : weights.table[name].shape[1]]


def error(found, expected):
    """Of the worst row."""
    return ((found.cpu().float() - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize(
    ("kind", "dtype", "tokens", "inputs", "tolerance"),
    [
        ("int8", torch.float32, 3, 300, 2e-6),
        ("int4", torch.float32, 17, 300, 2e-6),
        ("int4", torch.float16, 1, 2048, 1e-3),  # Split-K.
        ("int8", torch.bfloat16, 130, 300, 1e-2),
        ("int4", torch.float16, 70, 300, 1e-3),
        ("int8", torch.float32, 513, 300, 2e-6),  # Dequantized.
        ("int4", torch.float16, 513, 300, 1e-3),
    ],
)
def test_quantized_matmuls_are_near_the_exact_one_and_alike_in_any_layout(
    device, nan_in_new_memory, monkeypatch, kind, dtype, tokens, inputs, tolerance
):
    monkeypatch.setattr(matmul, "DEQUANTIZED_WEIGHTS", 0)  # 256 rows at a time.
    outputs = 264 if tokens > 512 else 72
    weights = InitialWeights(
        ModelConfig(family="gpt", layers=1, hidden=outputs, heads=4, ffn=inputs, context=8, vocab=9), 0
    )
    name, generator = "blocks.0.mlp_down.weight", torch.Generator().manual_seed(0)
    x, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in ((tokens, inputs), (outputs,)))
    matrix, bias = rounded(weights, name, kind), bias / 8
    assert error(matrix, weights.read(name)) < {"int8": 0.012, "int4": 0.13}[kind]
    found = 0
    for rank, part in enumerate(x.to(device).chunk(2, dim=1)):  # Of 300, the second starts inside an int4 group.
        shard = packed(weights, name, kind, device, 2, rank)
        found += matmul.matmul(part, shard, bias.to(device) if rank else None).float()
    assert error(found, x.float() @ matrix.T + bias) < tolerance


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("name", ["blocks.0.qkv.weight", "blocks.0.mlp_down.weight"])
def test_a_matrix_is_quantized_slice_by_slice_to_the_same_bits(kind, name, monkeypatch):
    weights = InitialWeights(ModelConfig(family="gpt", layers=1, hidden=80, heads=4, ffn=300, context=8, vocab=9), 0)
    whole, sizes, read = packed(weights, name, kind, "cpu", 2, 1), [], weights.read

    def counted_read(*args):
        sizes.append((box := read(*args)).numel())
        return box

    monkeypatch.setattr("mtnlg.weights.quantization.CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(weights, "read", counted_read)
    torch.testing.assert_close(packed(weights, name, kind, "cpu", 2, 1), whole, rtol=0, atol=0)
    assert max(sizes) <= 2 * 1000  # With no group, a rank also reads the other's columns, for their scales.


def run_ptx(ptx, registers, dtype):
    """The interpreter has no inline assembly. These are the four instructions, as the PTX manual defines them."""
    values = {"$1": registers}
    for name, operands in re.findall(r"([a-z][\w.]+) ([^;]+);", ptx.split(";", 1)[1]):
        target, *sources = operands.split(", ")
        a, b, c, table = [values[x] if x in values else np.uint32(int(x, 0)) for x in sources] + [0] * (
            4 - len(sources)
        )
        if name == "lop3.b32":
            terms = [
                (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1
            ]
            values[target] = np.bitwise_or.reduce(terms)
        elif name == {torch.bfloat16: "fma.rn.bf16x2", torch.float16: "fma.rn.f16x2"}[dtype]:
            a, b, c = (torch.from_numpy(x + 0 * registers).view(dtype).double() for x in (a, b, c))
            values[target] = (a * b + c).to(dtype)
        else:
            values[target] = {"mov.b32": a, "shr.u32": a >> b}[name]
    return values["$0"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bits", [8, 4])
def test_every_word_unpacks_exactly(device, bits, dtype):
    words = torch.randperm(2**16, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([(words >> shift) % 2**bits - 2 ** (bits - 1) for shift in range(0, 16, bits)]).to(dtype)
    registers = words.short().numpy().view(np.uint32)
    for field, values in enumerate(expected):
        assert run_ptx(unpacking_ptx(field, bits, dtype == torch.bfloat16), registers, dtype).equal(values)
    rows = 1024 if device.type == "cuda" else 2
    matrix = Matrix(words.short().view(-1, 64)[:rows].to(device), torch.ones(4, rows, device=device), bits)
    found = dequantize(matrix, 0, torch.empty(rows, 64 * len(expected), dtype=dtype, device=device)).cpu()
    assert found.equal(expected.view(len(expected), -1, 64).transpose(0, 1).flatten(1)[:rows])


@pytest.mark.parametrize("renormalize", [False, True])
def test_routing_is_the_models_with_ties_padding_and_nans(device, renormalize):
    spec, logits = (
        ExpertsSpec(0, 7, range(2, 5), 3, renormalize),
        torch.randn(350, 7, generator=torch.Generator().manual_seed(0)),
    )
    logits[:99].round_()
    logits[99], logits[100, 4] = 900 * torch.eye(7)[5], math.nan
    slots, expected = torch.arange(350).where(torch.arange(350) < 345, -1), plain.route(logits, torch.eye(7), spec)
    found = experts.route(logits.to(device), slots.to(device), spec)
    real = [row for row in range(345) if row != 100]
    assert found.chosen[real].tolist() == expected.chosen[real].tolist()
    torch.testing.assert_close(found.weights[real].cpu(), expected.weights[real])
    assert found.weights[100].isnan().all() and len(set(found.chosen[100].tolist()) & set(range(7))) == 3
    assert (found.chosen[345:] == -1).all()
    for expert, pairs, count in zip(spec.own, found.rows.pairs, found.rows.counts, strict=True):
        assert pairs[:count].tolist() == (found.chosen.flatten() == expert).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("kind", "dtype", "tokens", "tolerance"),
    [
        (None, torch.float32, 19, 2e-6),
        (None, torch.float16, 70, 2e-3),
        ("int8", torch.float16, 9, 2e-3),
        ("int4", torch.float32, 2, 2e-6),
    ],
)
def test_experts_on_two_ranks_match_torch_and_repeat_in_any_order(
    device, nan_in_new_memory, kind, dtype, tokens, tolerance
):
    sizes = {"hidden": 72, "heads": 2, "ffn": 40, "gated": False, "experts": 5, "experts_per_token": 2}
    weights = InitialWeights(ModelConfig(family="llama", layers=1, context=8, vocab=9, **sizes), 0)
    names, generator = [f"blocks.0.experts.{part}.weight" for part in ("up", "down")], torch.Generator().manual_seed(0)
    hidden, logits = torch.randn(tokens, 72, generator=generator).to(dtype), torch.randn(tokens, 5, generator=generator)
    logits[:, 1], logits[:, 3] = -50, 2  # One expert is unused, and one has nearly every token.
    up, down = (rounded(weights, name, kind) if kind else weights.read(name).to(dtype).float() for name in names)
    up, down, (shares, chosen) = up.view(5, 40, 72), down.view(5, 72, 40), logits.softmax(1).topk(2)
    expected = torch.einsum("ti,tkfi,tkof,tk->to", hidden.float(), up[chosen], down[chosen], shares)

    def on_rank(rank, order):
        spec = ExpertsSpec(0, 5, [range(3), range(3, 5)][rank], 2, False)
        routing, rows = experts.route(logits[order].to(device), order.to(device), spec), hidden[order].to(device)
        for name, stacked in zip(names, (up, down), strict=True):
            floats = Matrix(stacked[spec.own].flatten(0, 1).to(device, dtype))
            rows = matmul.grouped_matmul(
                rows, packed(weights, name, kind, device, 2, rank) if kind else floats, routing.rows
            )
        return experts.combine(rows, routing)

    order = torch.arange(tokens)
    first, second = on_rank(0, order), on_rank(1, order)
    assert error(first.float() + second, expected) < tolerance
    if device.type == "cuda" or tokens < 9:  # numpy's rounding depends on where a row lies.
        assert on_rank(1, order.flip(0)).flip(0).equal(second)


def test_an_unused_experts_weights_are_never_read(device):
    """Those of the last two lie in pages that cannot be read, so reading them would end the process."""
    if device.type == "cuda":
        pytest.skip("protects host memory")
    memory = mmap.mmap(-1, 3 * 64 * 256 * 4)
    stacked = torch.frombuffer(memory, dtype=torch.float32).view(3 * 64, 256)
    stacked[:64] = 1
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(stacked[64].data_ptr()), 2 * 64 * 256 * 4, 0) == 0
    logits = torch.tensor([[1.0, 0, 0], [0, 9, 0]])  # The second token is padding.
    routing = experts.route(logits, torch.tensor([0, -1]), ExpertsSpec(0, 3, range(3), 1, True))
    assert (matmul.grouped_matmul(torch.ones(2, 256), Matrix(stacked), routing.rows)[0] == 256).all()
