"""Planted faults, which show that the budgets on `meta` can fail."""

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional

from support.meta_device import MetaDevice

HOST, IDS = torch.ones(4, 4), torch.tensor([0, 2])


@triton.jit
def _clear(target):
    tl.store(target, 0.0)


def upload_in_backward(x):
    x.requires_grad_().register_hook(lambda gradient: gradient + torch.tensor([1.0], device=x.device))
    x.sum().backward()


FAULTS = {
    "mixed": {
        "mm": lambda x: x @ HOST,
        "linear": lambda x: functional.linear(x, HOST),
        "embedding": lambda x: functional.embedding(IDS, x),
        "add_": lambda x: x.add_(HOST),
        "host scalar written": lambda x: torch.zeros(()).add_(x.sum()),
        "host tensor, device index": lambda x: HOST[IDS.to(x.device, non_blocking=True)],
        "triton": lambda x: _clear[(1,)](HOST),
    },
    "blocking_copies": {
        "to": lambda x: HOST.to(x.device),
        "copy_": lambda x: x.copy_(HOST),
        "tensor": lambda x: torch.tensor([1, 2], device=x.device),
        "new_tensor": lambda x: x.new_tensor([1, 2]),
        "host index": lambda x: x[IDS],
        "list index": lambda x: x[:, [0, 2]],
        "backward": upload_in_backward,
    },
    "waits": {
        "item": lambda x: x.sum().item(),
        "if": lambda x: bool(x.isnan().any()),
        "tolist": lambda x: x.tolist(),
        "cpu": lambda x: x.cpu(),
        "copy_": lambda x: HOST.clone().copy_(x),
        "nonzero": lambda x: x.nonzero(),
        "mask": lambda x: x[x > 0],
        "bincount": lambda x: x[0].long().bincount(minlength=3),
        "synchronize": lambda x: torch.cuda.synchronize(),
        "event": lambda x: torch.cuda.Event().synchronize(),
    },
    "unaligned": {"mm": lambda x: x @ x.new_empty(4, 5)},
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in FAULTS for name in FAULTS[kind]])
def test_a_planted_fault_is_found_and_placed(kind, name):
    with MetaDevice() as device:
        try:
            FAULTS[kind][name](torch.empty(4, 4, device="meta"))
        except RuntimeError:  # `meta` itself refuses a few.
            assert kind == "mixed"
    assert {each for each in FAULTS if getattr(device, each)} == {kind}
    assert "test_meta_device.py" in getattr(device, kind)[0]


def test_an_argument_that_a_gpu_would_truncate_is_refused():
    @triton.jit
    def _fill(target, value: int):
        tl.store(target, value)

    with MetaDevice():
        _fill[(1,)](torch.empty(1, device="meta"), 2**31 - 1)
        with pytest.raises(AssertionError, match="value is no int32"):
            _fill[(1,)](torch.empty(1, device="meta"), 2**31)


def test_sound_work_is_only_counted_and_torch_is_left_as_it_was():
    with MetaDevice() as device:
        x = HOST.pin_memory().to("meta", non_blocking=True)
        y = (x.T[:2] @ x) * torch.tensor(2.0)
        _clear[(1,)](torch.empty_like(y))
        y.to("cpu", non_blocking=True)
        HOST @ HOST
    assert not any(getattr(device, kind) for kind in FAULTS)
    assert device.launches == {"_to_copy": 2, "mm": 1, "mul": 1, "_clear": 1}
    with pytest.raises((NotImplementedError, RuntimeError)):
        x.tolist()
