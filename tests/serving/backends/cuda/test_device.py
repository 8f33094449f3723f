"""Streams and the one-shot all-reduce, with stand-ins for what needs CUDA."""

import weakref
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist

from mtnlg.model.attention import slope_tensor
from mtnlg.model.rope import RopeSpec, rope_frequencies
from mtnlg.parallel.groups import DistributedGroup, SingleRankGroup
from mtnlg_serve.backends.cuda import all_reduce, device


def test_the_callers_stream_is_kept_and_ordered_with_ours(monkeypatch):
    log = []
    callers, ours = (
        SimpleNamespace(name=name, wait_stream=lambda other, name=name: log.append(f"{name} waits for {other.name}"))
        for name in ("caller's", "ours")
    )

    @contextmanager
    def stream(chosen):
        log.append(f"enter {chosen.name}")
        yield
        log.append("leave")

    cuda = SimpleNamespace(set_device=lambda _: None, current_stream=lambda: callers, stream=stream)
    monkeypatch.setattr(device.torch, "cuda", cuda)
    with device.Gpu.use(SimpleNamespace(device=None, _stream=ours)):
        log.append("work")
    assert log == ["ours waits for caller's", "enter ours", "work", "leave", "caller's waits for ours"]


def test_models_queue_on_one_stream_and_each_captures_on_its_own(monkeypatch):
    """Freeing a graph frees the cuBLAS workspace of the stream that captured it."""
    cuda = MagicMock(Stream=lambda index: object())
    monkeypatch.setattr(device.torch, "cuda", cuda)
    monkeypatch.setattr(device, "_stream_of", cache(device._stream_of.__wrapped__))
    first, second = device.Gpu(0), device.Gpu(0)
    for gpu in (first, first, second):
        gpu.capture(lambda: None)
    large, small, others = (call.kwargs["stream"] for call in cuda.graph.call_args_list)
    assert large is small  # Or they would share no memory.
    assert first._stream is second._stream and len({first._stream, large, others}) == 3


def test_the_constants_that_a_graph_reads_outlive_other_models():
    def constants(number):
        return rope_frequencies(RopeSpec(8, 2.0 + number, None)), slope_tensor((float(number),), torch.device("cpu"))

    held = [*map(weakref.ref, constants(0))]
    for number in range(1, 300):
        constants(number)
    assert all(each() is not None for each in held)


@pytest.fixture
def first_of_two(monkeypatch):
    """Rank 0 of two GPUs. The other holds twice its values. torch's own schema checks the kernel's arguments."""
    calls, library = [], torch.library.Library("symm_mem", "IMPL")

    def one_shot(buffer, local, reduction, name, out):
        assert (buffer.shape, buffer.dtype, reduction, name) == (out.shape, out.dtype, "sum", "ranks")
        calls.append("one-shot")
        return out.copy_(3 * local)

    library.impl("one_shot_all_reduce_copy_out", one_shot, "CPU")
    state, full = SimpleNamespace(calls=calls, host="a", agrees=True), torch.full

    def gather_json(_, value, to_all):
        return [["a", 0], [state.host, 1]] if isinstance(value, list) else [value, state.agrees]

    for owner, name, stand_in in [
        (dist, "get_rank", lambda group: 0),
        (dist, "get_world_size", lambda group: 2),
        (dist, "all_reduce", lambda *_: calls.append("nccl")),
        (torch, "full", lambda *given, device: full(*given)),
        (torch.cuda, "can_device_access_peer", lambda *_: True),
        (all_reduce, "gather_json", gather_json),
        (all_reduce._symmetric_memory, "empty", lambda size, dtype, device: torch.empty(size, dtype=dtype)),
        (all_reduce._symmetric_memory, "rendezvous", lambda *_: None),
    ]:
        monkeypatch.setattr(owner, name, stand_in)
    nccl = DistributedGroup(type("Ranks", (), {"group_name": "ranks", "size": lambda _: 2})())
    state.join = lambda: all_reduce.with_one_shot(SingleRankGroup(), nccl, torch.device("cuda", 0))
    yield state
    library._destroy()


def test_small_sums_take_one_shot_and_the_rest_nccl(first_of_two):
    group, hidden = first_of_two.join(), torch.ones(4, 4096, dtype=torch.bfloat16)
    first_of_two.calls.clear()
    group.all_reduce(hidden)
    assert (hidden == 3).all()
    for tensor in (hidden.repeat(64, 1), hidden.half(), torch.ones(3)):
        group.all_reduce(tensor)
    group.all_reduce(hidden, "max")
    assert first_of_two.calls == ["one-shot"] + ["nccl"] * 4


@pytest.mark.parametrize("fault", ["two hosts", "another rank fails", "no peer access", "rendezvous", "wrong sum"])
def test_nccl_is_kept_where_one_shot_does_not_work(first_of_two, monkeypatch, fault):
    def refuse(*_):
        raise RuntimeError

    monkeypatch.setattr(
        *{
            "two hosts": (first_of_two, "host", "b"),
            "another rank fails": (first_of_two, "agrees", False),
            "no peer access": (torch.cuda, "can_device_access_peer", lambda *_: False),
            "rendezvous": (all_reduce._symmetric_memory, "rendezvous", refuse),
            "wrong sum": (all_reduce.OneShotGroup, "all_reduce", lambda *_: None),
        }[fault]
    )
    assert type(first_of_two.join()) is DistributedGroup
