"""Finds a GPU's faults without one: `meta` stands in for the device, under a dispatch mode that keeps count.

    with MetaDevice() as device:
        model = build("meta")
        step(model)  # Fills the caches.
        device.reset()
        step(model)
    assert not (device.mixed or device.blocking_copies or device.waits)

Nothing is computed: whatever is read from the device is zero, and Triton's kernels are only recorded. Code that tests
`is_cuda` takes its other branch, so test for the CPU instead.
"""

import inspect
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

aten = torch.ops.aten
_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.set_, aten.resize_, aten.record_stream),
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_MATMULS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NOT_THE_CALLER = (str(Path(torch.__file__).parent), __file__)


class TritonLaunch(NamedTuple):
    kernel: KernelInterface
    grid: tuple
    args: tuple
    options: dict


class MetaDevice(TorchDispatchMode):
    """Each list of faults has the operation's name, and the line that called it."""

    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.mixed = []  # Operations on two devices, which CUDA refuses.
        self.blocking_copies = []  # To the device. Each waits for all the work that is queued there.
        self.waits = []  # Blocking reads of the device's values, and synchronizations.
        self.unaligned = []  # Matmuls whose rows are no multiple of 16 bytes: cuBLAS has only slow kernels for them.
        self.launches = Counter()  # Work on the device, by the name of torch's operation or of the Triton kernel.
        self.triton_launches = []

    def __enter__(self):
        self._patches = ExitStack()
        for owner, name, stand_in in self._stand_ins():
            self._patches.enter_context(mock.patch.object(owner, name, stand_in))
        return super().__enter__()

    def __exit__(self, *failure):
        self._patches.close()
        return super().__exit__(*failure)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operation, name = kwargs or {}, func.overloadpacket, func.overloadpacket.__name__
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if operation is aten._to_copy:
            target = torch.device(kwargs.get("device") or args[0].device)
            if self._is_download(args[0], target, kwargs.get("non_blocking"), name):
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            return func(*args, **kwargs)
        if operation is aten.copy_:
            non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
            if self._is_download(args[1], args[0].device, non_blocking, name):
                return args[0].zero_()
            return func(*args, **kwargs)

        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_device = any(x.is_meta for x in tensors) or str(kwargs.get("device")) == "meta"
        if not on_device:
            return func(*args, **kwargs)
        if not (func.is_view or operation in _NO_KERNEL or torch.Tag.inplace_view in func.tags):
            self.launches[name] += 1
        # A kernel takes a CPU scalar by value, but cannot write to it.
        on_host = [x for x in tensors if x.is_cpu and (x.ndim or (x is tensors[0] and func._schema.is_mutable))]
        indices = [x for x in args[1] if x is not None] if operation in _INDEXING else []
        if on_host:
            uploaded = {*map(id, on_host)} <= {*map(id, indices)}  # torch copies indices to the device itself.
            _note(self.blocking_copies if uploaded else self.mixed, name)
        if operation in _INDEXING:
            reads_values = any(x.is_meta and x.dtype == torch.bool for x in indices)
        else:
            reads_values = _READS_VALUES.intersection(func.tags) and kwargs.get("output_size") is None
        if reads_values:
            _note(self.waits, name)
            return _on_zeros(func, args, kwargs)
        result = func(*args, **kwargs)
        if operation in _MATMULS and any(max(x.stride()[-2:]) * x.element_size() % 16 for x in (*tensors[-2:], result)):
            _note(self.unaligned, name)
        return result

    def _is_download(self, source, target, non_blocking, name):
        """Counts a copy."""
        to_device = target.type == "meta"
        if source.is_meta or to_device:
            self.launches[name] += 1
        if source.is_meta != to_device and not non_blocking:
            _note(self.blocking_copies if to_device else self.waits, name)
        return source.is_meta and not to_device

    def _stand_ins(self):
        """For what never reaches the dispatcher, and what a CPU build of torch lacks."""
        device, generator = self, torch.Generator

        def from_host_data(make):
            def counted(*args, **options):
                result = make(*args, **options)
                if result.is_meta and not isinstance(args[-1], torch.Tensor):
                    _note(device.blocking_copies, make.__name__)
                return result

            return counted

        def by_list(index):
            def counted(tensor, key, *value):
                if tensor.is_meta and any(isinstance(x, list | range) for x in (key if type(key) is tuple else [key])):
                    _note(device.blocking_copies, index.__name__)
                return index(tensor, key, *value)

            return counted

        def launcher(kernel, grid):
            def launch(*args, **options):
                _require_declared_types(kernel, args, options)
                device.launches[kernel.fn.__name__] += 1
                device.triton_launches.append(TritonLaunch(kernel, grid, args, options))
                if any(isinstance(x, torch.Tensor) and not x.is_meta for x in (*args, *options.values())):
                    _note(device.mixed, kernel.fn.__name__)

            return launch

        def synchronize(*_):
            _note(device.waits, "synchronize")

        class Event:
            def __init__(self, *_, **__):
                self.record = self.wait = lambda *_: None
                self.synchronize = synchronize

        class Generator(generator):
            def __new__(cls, device="cpu"):
                return generator()

        yield from ((torch, name, from_host_data(getattr(torch, name))) for name in ("tensor", "as_tensor"))
        yield torch.Tensor, "new_tensor", from_host_data(torch.Tensor.new_tensor)
        for name in ("__getitem__", "__setitem__"):
            yield torch.Tensor, name, by_list(getattr(torch.Tensor, name))
        yield torch.Tensor, "pin_memory", lambda tensor: tensor
        yield torch, "Generator", Generator
        yield torch.cuda, "synchronize", synchronize
        yield torch.cuda, "Event", Event
        yield KernelInterface, "__getitem__", launcher


def _require_declared_types(kernel, args, options):
    """On a GPU, Triton takes `int` for 32 bits and drops the others without a word. Its interpreter keeps them."""
    declared = inspect.signature(kernel.fn).parameters
    for name, value in (*zip(declared, args, strict=False), *options.items()):
        if name in declared and declared[name].annotation in (int, "int"):
            assert isinstance(value, int) and -(2**31) <= value < 2**31, f"{kernel.fn.__name__}: {name} is no int32"


def _on_zeros(func, args, kwargs):
    """The result of an operation that `meta` cannot run, since it depends on values."""
    if func._schema.is_mutable:
        return args[0]
    args, kwargs = tree_map_only(torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), (args, kwargs))
    return tree_map_only(torch.Tensor, lambda x: x.to("meta"), func(*args, **kwargs))


def _note(faults, name):
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    faults.append(f"{name} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
