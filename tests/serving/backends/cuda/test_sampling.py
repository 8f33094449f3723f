"""Sampling on the device: the kernel's tokens, and what a step asks of the host."""

from types import SimpleNamespace

import pytest
import torch

from mtnlg.parallel.groups import SingleRankGroup
from mtnlg_serve.backends.cuda.kernels import sampling
from mtnlg_serve.backends.cuda.logits import CudaLogits
from mtnlg_serve.backends.reference.logits import TorchLogits
from mtnlg_serve.engine.calls import Call
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.overlap_engine import OverlappingEngine
from mtnlg_serve.engine.sampling.device_sampler import PendingSamples
from mtnlg_serve.engine.sampling.sampler import SampleRow, sample
from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits
from mtnlg_serve.engine.scheduler import SchedulerConfig
from mtnlg_serve.engine.sequence import Sequence
from support.fake_backend import make_request
from support.meta_backend import MODELS, cuda_backend_on_meta
from support.meta_device import MetaDevice

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on infinities.
OPTIONS = [
    {"temperature": 0, "repetition_penalty": 2.0},
    {"top_p": 0.6, "temperature": 2.0},
    {"top_p": 0.0},
    {"top_k": 3, "temperature": 3.0},
    {"min_p": 0.3, "logit_bias": {5: 4.0}},
    *({"top_k": top_k, "top_p": 0.7, "temperature": 4.0} for top_k in (6, 40, 200, 299)),
]


@pytest.mark.slow
def test_the_kernel_gives_the_host_samplers_tokens_for_a_seed(device, monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK", 256)
    ids, group, asked = range(300), SingleRankGroup(), OPTIONS * 4
    values = 2 * torch.randn(len(asked), len(ids), generator=torch.Generator().manual_seed(0))
    values[: len(OPTIONS)].round_()  # Ties at every edge.
    values[-len(OPTIONS) :, ::2] = -torch.inf
    backend = SimpleNamespace(group=group, device_group=group, ids=ids, vocab=len(ids))

    def rows():
        requests = [make_request([2, 5], seed=seed, **options) for seed, options in enumerate(asked)]
        return [SampleRow(row, Sequence(request, 0, Call(0), None), 0) for row, request in enumerate(requests)]

    expected = sample(ShardedLogits(backend, TorchLogits(values.clone(), ids)), rows())
    for logits in (CudaLogits(values.clone().to(device), ids), TorchLogits(values.clone().to(device), ids)):
        assert PendingSamples(backend, logits, rows(), [], lambda logits, rows: None).wait()[1] == expected


@pytest.mark.parametrize(("kind", "tp"), [(OverlappingEngine, 1), (OverlappingEngine, 3), (Engine, 1)])
def test_a_sampled_step_waits_for_the_device_once_whatever_its_options(kind, tp):
    asked = [
        *OPTIONS,
        {"presence_penalty": 1.0, "frequency_penalty": 1.0, "min_tokens": 9, "stop_ids": [7]},
        {"logit_bias": dict.fromkeys(range(300), 1.0)},
        {"logprobs": True, "top_logprobs": 5, "repetition_penalty": 1.2, "n": 2},
    ]
    with MetaDevice() as device:
        backend = cuda_backend_on_meta(MODELS["llama-8b"], tp=tp, step_tokens=64)
        backend.device_group.all_gather = lambda tensor: tensor.expand(tp, *tensor.shape)
        engine, waits = kind(backend, SchedulerConfig(1024, 64, 64, True)), []
        for _ in range(4):
            for options in asked:  # Anew, since on `meta` a logprob is NaN and ends its reply.
                engine.add(make_request([2, 5], **options))
            device.reset()
            engine.step()
            assert (device.mixed, device.blocking_copies, device.launches["_best"]) == ([], [], 1)
            waits.append(len(device.waits))
    # With overlap, the wait is for the step before.
    assert waits == [kind is Engine, 1, 1, 1]
