"""Encoders on the cuda and torch back ends, and their self-check."""

import copy
import dataclasses
import math

import pytest
import torch
from torch.nn import functional

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.model.attention import AttentionSpec
from mtnlg_serve.backends.base import BackendOptions, EncoderForwardBatch, RankInfo
from mtnlg_serve.backends.cuda import encoder
from mtnlg_serve.backends.cuda.encoder import BufferedEncoderBatch, CudaEncoder, EncoderInputBuffers
from mtnlg_serve.backends.parity import check_backend
from mtnlg_serve.backends.reference.encoder import TorchEncoder
from mtnlg_serve.backends.registry import BackendChoice
from support.onnx_ranks import ENCODER_BATCH, round_to_int8, states_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on NaNs in padding.
OPTIONS = BackendOptions("fp32", None, torch.get_num_threads(), (), num_blocks=0, step_tokens=80)
SHORT = EncoderForwardBatch([5, 400, 7, 9, 3], [0, 1, 0, 0, 1], [2, 3], [1, 2, 4])


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(encoder, "BUCKETS", (8,))


@pytest.mark.parametrize(
    ("size", "dtype", "lengths", "tolerance"),
    [
        (64, torch.float32, [70, 1, 33, 64], 2e-5),
        (40, torch.float16, [1, 4, 2], 4e-3),
        (12, torch.bfloat16, [130], 4e-2),
    ],
)
def test_attention_sees_all_of_its_own_text_and_nothing_else(device, size, dtype, lengths, tolerance):
    count, buffers = sum(lengths), EncoderInputBuffers(512, 200, device)
    qkv = torch.randn(count, 6, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    qkv[-1, :4] *= 120  # The score of this query and key is beyond fp16.
    shape = buffers.write(EncoderForwardBatch([0] * count, [0] * count, lengths, [0]))
    padded = functional.pad(qkv, (0, 0, 0, 0, 0, shape.tokens - count), value=math.nan).to(device)
    found = BufferedEncoderBatch(buffers, shape).attend(AttentionSpec(0, 2, 2, size, 0.1, None), *padded.chunk(3, 1))[
        :count
    ]
    texts = qkv.double().transpose(0, 1).split(lengths, 1)
    expected = torch.cat([functional.scaled_dot_product_attention(*text.chunk(3), scale=0.1) for text in texts], 1)
    torch.testing.assert_close(found.cpu().double(), expected.transpose(0, 1), rtol=tolerance, atol=2 * tolerance)


@pytest.mark.parametrize("kind", [CudaEncoder, TorchEncoder])
def test_two_stages_give_the_states_of_transformers_eagerly_and_in_buckets(device, bert, nan_in_new_memory, kind):
    first, last = (kind(find_model(bert[0]), OPTIONS, RankInfo(stage=stage, stages=2)) for stage in (0, 1))
    for batch in (
        ENCODER_BATCH._replace(output_indices=range(0, 65, 2)),
        SHORT,
        EncoderForwardBatch([8], [1], [1], [0]),
    ):
        found = last.read(batch, first.read(batch)).cpu()
        torch.testing.assert_close(found, states_of(bert[1], batch)[batch.output_indices], rtol=0, atol=1e-4)
    assert [name for name, _ in last._model.head.named_children()] == ["norm"]


def test_int8_in_fp16_is_transformers_with_rounded_weights(device, bert):
    model = copy.deepcopy(bert[1])
    round_to_int8(model.bert.encoder)
    options = dataclasses.replace(OPTIONS, dtype="fp16", quantize="int8")
    found = CudaEncoder(find_model(bert[0]), options, RankInfo()).read(SHORT).cpu()
    rounded, exact = (
        (found - states_of(each, SHORT)[SHORT.output_indices]).norm() / found.norm() for each in (model, bert[1])
    )
    assert found.dtype == torch.float32 and rounded < 0.004 < exact


def test_batches_of_one_bucket_launch_the_same_kernels_on_the_same_addresses(device, bert, launches):
    backend = CudaEncoder(find_model(bert[0]), OPTIONS, RankInfo())
    first, second = (
        launches(backend.read, batch) for batch in (SHORT, EncoderForwardBatch([1] * 8, [0] * 8, [1] * 8, [7]))
    )
    assert first == second and [name for name, *_ in first].count("_attend") == 2


class Faulty(TorchEncoder):
    def read(self, batch, hidden=None):
        return super().read(self.fault(batch), hidden)


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        (0, lambda batch: batch._replace(segments=[0] * len(batch.tokens))),
        (1, lambda batch: batch._replace(lengths=[len(batch.tokens)])),
        (1, lambda batch: batch._replace(output_indices=range(len(batch.output_indices)))),
    ],
    ids=["segments", "texts see each other", "rows"],
)
def test_each_kind_of_fault_fails_the_check(bert, stage, fault):
    source, rank_info = find_model(bert[0]), RankInfo(stage=stage, stages=2)
    backend = Faulty(source, OPTIONS, rank_info, device=torch.device("cpu"))
    backend.fault = fault
    with pytest.raises(MtnlgError, match=f"fails its self-check in stage {stage} .* it gives an error of"):
        check_backend(BackendChoice("torch", False, "fp32", None), backend, source, OPTIONS, rank_info, asked=True)
