"""Quantizing reads only a rank's own bytes, and `mtnlg-convert --quantize` stores what a GPU server would hold."""

import json
import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mtnlg.checkpoint.reader import Checkpoint
from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.model.attention import CausalBatch
from mtnlg.model.linear import ModelContext
from mtnlg.model.transformer import Model
from mtnlg.parallel.groups import SingleRankGroup
from mtnlg.parallel.layout import ParallelLayout, stage_of
from mtnlg.parallel.regions import volume
from mtnlg.parity.reference_model import ReferenceModel
from mtnlg.weights import quantization
from mtnlg.weights.quantization import QuantizedShard
from mtnlg.weights.safetensors_io import StoredTensor
from mtnlg_convert.conversion import convert
from mtnlg_convert.inspection import inspect
from mtnlg_convert.source import find_source
from mtnlg_convert.streams import Streams
from mtnlg_convert.writers import write_checkpoint
from support import tiny
from support.cpu_models import RandomModel

FIXTURES = tiny.ROOT / "tests" / "fixtures"
SIZES = {"family": "llama", "layers": 2, "hidden": 70, "heads": 6, "kv_heads": 2, "head_size": 22, "context": 8}
CONFIG = ModelConfig(**SIZES, vocab=31, ffn=1101, experts=5, expert_ffn=67, dense_layers=[0])
KINDS = pytest.mark.parametrize("kind", ["int8", "int4"])


def matrices(weights):
    return [spec.name for spec in weights.table.values() if spec.quantized]


def held(weights, tp, rank, kind, group=None):
    """A rank's values and scales of each matrix."""
    shards = [list(QuantizedShard(weights, x, tp, rank, kind).chunks("cpu", group)) for x in matrices(weights)]
    return [torch.cat([getattr(rows, part) for rows in chunks]) for chunks in shards for part in ("values", "scales")]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def save(model, folder, kind, tp=1, pp=1):
    write_checkpoint(folder, Streams(model, None, True, quantize=kind), ParallelLayout(tp, pp), None)
    return folder


class ThreadGroup:
    def __init__(self, size):
        self._given, self._barrier = {}, threading.Barrier(size, timeout=60)

    def all_reduce(self, tensor, reduction):
        self._given[threading.get_ident()] = tensor.clone()
        self._barrier.wait()
        tensor.copy_(getattr(torch.stack(list(self._given.values())), f"a{reduction}")(0))
        self._barrier.wait()


def test_ranks_that_share_their_peaks_read_each_weight_once_and_round_alike(monkeypatch):
    monkeypatch.setattr(quantization, "CHUNK_ELEMENTS", 5505)  # 15 rows of the narrower ranks, and 14 of the widest.
    model, group, read = RandomModel(CONFIG.model_copy(update={"ffn": 1102, "kv_heads": 3})), ThreadGroup(3), []
    expected, fill = [held(model, 3, rank, "int8") for rank in range(3)], model._fill
    monkeypatch.setattr(model, "_fill", lambda *arguments: (read.append(volume(arguments[2])), fill(*arguments)))
    with ThreadPoolExecutor(3) as threads:
        assert_equal(list(threads.map(lambda rank: held(model, 3, rank, "int8", group), range(3))), expected)
    assert sum(read) == sum(math.prod(model.table[name].shape) for name in matrices(model))


@KINDS
def test_stored_weights_are_what_any_layout_would_round(tmp_path, monkeypatch, kind):
    model = RandomModel(CONFIG)
    expected = {(tp, rank): held(model, tp, rank, kind) for tp in (1, 5) for rank in range(tp)}
    save(model, tmp_path / "first", kind, tp=3, pp=2)
    monkeypatch.setattr(quantization, "rounded", None)
    monkeypatch.setattr("mtnlg_convert.rounded_weights.rounded", None)
    assert f"stored {kind} weights kept exactly" in convert(tmp_path / "first", tmp_path / "resharded", tp=2)
    for folder in ("first", "resharded"):
        stored = Checkpoint(tmp_path / folder)
        assert_equal({layout: held(stored, *layout, kind) for layout in expected}, expected)
    for name, values, scales in zip(matrices(model), expected[1, 0][::2], expected[1, 0][1::2], strict=True):
        product = (values.unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]).flatten(1)
        assert_equal(stored.read(name, (range(3, 50), range(65, 67))), product[3:50, 65:67])
        exact = model.read(name)
        assert 0 < (stored.read(name) - exact).norm() / exact.norm() < {"int8": 0.01, "int4": 0.12}[kind]
    assert_equal(stored.read("embedding.tokens.weight"), model.read("embedding.tokens.weight"))


@pytest.mark.parametrize(("kind", "bits"), [("int8", 8.2), ("int4", 4.5)])
def test_a_rank_reads_only_its_own_quantized_bytes_whatever_layout_wrote_them(tmp_path, monkeypatch, kind, bits):
    """Once for their checksums and once for their values."""
    model = RandomModel(ModelConfig(family="gpt", layers=1, hidden=16, heads=8, ffn=2048, context=8, vocab=31))
    stored, mapped, map_bytes = Checkpoint(save(model, tmp_path / "out", kind)), [], StoredTensor._bytes
    monkeypatch.setattr(StoredTensor, "_bytes", lambda self, a, b: (mapped.append(b - a), map_bytes(self, a, b))[1])
    list(QuantizedShard(stored, "blocks.0.mlp_down.weight", 8, 5, kind).chunks())
    assert 16 * 2048 / 8 * 4 / 8 < sum(mapped) <= 2 * 16 * 2048 / 8 * bits / 8


@KINDS
def test_version_2_still_opens_and_is_still_what_is_written(tmp_path, kind):
    folder = FIXTURES / f"checkpoint-v2-{kind}"
    stored, exact = find_model(folder).weights(), find_model(FIXTURES / "checkpoint-v1").weights()
    assert_equal(held(stored, 1, 0, kind), held(exact, 1, 0, kind))
    said = convert(FIXTURES / "checkpoint-v1", tmp_path / "out", quantize=kind)
    said += dict(inspect(find_source(folder, None)))["Weights"]
    assert f"{kind} weights, " in said and "bit for bit after rounding" in said and f"quantized to {kind}" in said
    assert (tmp_path / "out" / "manifest.json").read_text() == (folder / "manifest.json").read_text()


def test_a_run_is_quantized_without_its_optimizer(tmp_path):
    assert "weights only" in convert(FIXTURES / "run-v1" / "run", tmp_path / "out", quantize="int8", dtype="bf16")
    stored = Checkpoint(tmp_path / "out")
    assert stored.manifest.training is None and stored.dtype("head.norm.weight") == torch.bfloat16


@KINDS
def test_the_self_checks_reference_streams_experts_and_rounds_them_alike(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(quantization, "CHUNK_ELEMENTS", 7000)  # Chunks end inside an expert.
    model, ids = RandomModel(CONFIG), torch.tensor([3, 1, 4, 15, 9])
    rounded = Model(ModelContext(CONFIG)).load(Checkpoint(save(model, tmp_path / "out", kind)))
    reference = ReferenceModel(model, SingleRankGroup(), kind, torch.device("cpu"))
    found = reference.run(stage_of(CONFIG), ids, CausalBatch(1, 5), torch.arange(5))
    torch.testing.assert_close(found, rounded(ids, CausalBatch(1, 5)).detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("quantize", "message"), [("int8", "values of blocks.0.qkv.weight cannot be I4"), (None, "damaged: values of")]
)
def test_a_manifest_must_name_the_quantization_of_its_slices(tmp_path, quantize, message):
    path = shutil.copytree(FIXTURES / "checkpoint-v2-int4", tmp_path / "copy") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantize": quantize, "checksum": None}))
    with pytest.raises(MtnlgError, match=message):
        find_model(path.parent)


@KINDS
@pytest.mark.parametrize("name", ["blocks.0.qkv.weight", "blocks.0.mlp_down.weight"])
def test_nan_is_refused(tmp_path, kind, name):
    model = RandomModel(CONFIG)
    model.tensors[name][3, 5] = math.nan
    for attempt in (lambda: held(model, 1, 0, kind), lambda: save(model, tmp_path / "out", kind)):
        with pytest.raises(MtnlgError, match=f"{name} holds NaN"):
            attempt()
