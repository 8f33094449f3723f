"""A strict stand-in for the `tensorrt` module, whose engines run on the CPU with onnxruntime.

It has only the names that we use, and `differences` holds those to the real bindings. It enforces the rules that
NVIDIA documents for contexts and CUDA graphs. Its state has names that start with an underscore.
"""

import ctypes
import enum
import inspect
import json
import math
import re
from collections import namedtuple
from pathlib import Path

import numpy as np

__version__ = "11.4.0"
_failing = set()  # The calls that report failure.
_built = []  # The pieces' paths.
_scratch = set()  # Every (address, size) that a context was given.
_captures = []  # The last one, if not None, is being recorded: a list of functions that replay it.
_STREAM = 0x5712


def _fails(logger):
    name = inspect.currentframe().f_back.f_code.co_name
    if name in _failing:
        logger.log(ILogger.Severity.ERROR, f"reason of {name}")
    return name in _failing


def _capturing():
    return bool(_captures) and _captures[-1] is not None


class NetworkDefinitionCreationFlag(enum.IntEnum):
    STRONGLY_TYPED = 0


class BuilderFlag(enum.Enum):
    TF32 = enum.auto()


class ExecutionContextAllocationStrategy(enum.Enum):
    USER_MANAGED = enum.auto()


class ILogger:
    class Severity(enum.IntEnum):
        ERROR = 1
        WARNING = 2

    def log(self, severity, msg):
        raise NotImplementedError


class ITensor:
    name = shape = None


class INetworkDefinition:
    num_inputs = 0

    def get_input(self, index):
        tensor, value = ITensor(), self._graph.input[index]
        tensor.name, tensor.shape = value.name, [size.dim_value or -1 for size in value.type.tensor_type.shape.dim]
        return tensor


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._logger = network, logger

    def parse_from_file(self, model):
        import onnx

        network = self._network
        network._path, network._graph = model, onnx.load(model, load_external_data=False).graph
        network.num_inputs = len(network._graph.input)
        return not _fails(self._logger)


class IOptimizationProfile(dict):
    def set_shape(self, input, min, opt, max):
        assert min <= opt <= max
        self[input] = (min, max)


class IBuilderConfig:
    def __init__(self, logger):
        self._logger, self._profiles, self._flags = logger, [], {BuilderFlag.TF32}

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def create_timing_cache(self, serialized_timing_cache):
        return None if _fails(self._logger) else object()

    def set_timing_cache(self, cache, ignore_mismatch):
        return not _fails(self._logger)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return -1 if _fails(self._logger) else len(self._profiles) - 1


class Builder:
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        return None if _fails(self._logger) else INetworkDefinition()

    def create_builder_config(self):
        return None if _fails(self._logger) else IBuilderConfig(self._logger)

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        dtype = json.loads(Path(network._path).with_name("pieces.json").read_text())["conversion"]["dtype"]
        assert config._flags == (set() if dtype == "fp32" else {BuilderFlag.TF32})
        if _fails(self._logger):
            return None
        _built.append(network._path)
        return json.dumps([network._path, config._profiles]).encode()


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        return None if _fails(self._logger) else ICudaEngine(self._logger, *json.loads(serialized_engine))


class ICudaEngine:
    device_memory_size_v2 = 0

    def __init__(self, logger, path, profiles):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._logger, self._profiles, self._session = logger, profiles, onnxruntime.InferenceSession(path, options)
        self._path, self.device_memory_size_v2 = path, Path(path).stat().st_size

    def create_execution_context(self, strategy):
        assert not _capturing() and strategy is ExecutionContextAllocationStrategy.USER_MANAGED
        return None if _fails(self._logger) else IExecutionContext(self)


_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int32)": np.int32}
_Memory = namedtuple("_Memory", "address size")


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._logger, self._profile = engine, engine._logger, engine._profiles[0]
        self._shapes, self._addresses, self._memory, self._warm = {}, {}, None, False

    def _change(self):
        assert not self._warm, "a context was changed after its first run"

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._change()
        self._profile = self._engine._profiles[profile_index]
        return stream_handle == _STREAM and not _fails(self._logger)

    def set_device_memory(self, memory, size):
        self._change()
        self._memory = _Memory(memory, size)
        _scratch.add(self._memory)

    def set_tensor_address(self, name, memory):
        self._change()
        self._addresses[name] = memory
        return not _fails(self._logger)

    def set_input_shape(self, name, shape):
        self._change()
        self._shapes[name] = shape
        fits = all(low <= size <= high for size, low, high in zip(shape, *self._profile[name], strict=True))
        return fits and not _fails(self._logger)

    def execute_async_v3(self, stream_handle):
        assert stream_handle == _STREAM and self._memory.size >= self._engine.device_memory_size_v2
        assert len(set(self._addresses.values())) == len(self._addresses), "an output overlaps another tensor"
        if _capturing():
            assert self._warm, "the first run was captured"
            _captures[-1].append(self._run)
        else:
            self._warm = True
            self._run()
        return not _fails(self._logger)

    def _run(self):
        session = self._engine._session
        inputs = {item.name: self._view(item, self._shapes[item.name]) for item in session.get_inputs()}
        ctypes.memset(self._memory.address, 0xFF, self._engine.device_memory_size_v2)
        for item, result in zip(session.get_outputs(), session.run(None, inputs), strict=True):
            self._view(item, result.shape)[:] = result

    def _view(self, item, shape):
        dtype = np.dtype(_TYPES[item.type])
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(self._addresses[item.name])
        return np.frombuffer(memory, dtype).reshape(shape)


def differences(real, ours=None, prefix=""):
    """Each public name here that `real` lacks, and each method whose parameters it names or orders otherwise."""
    for name, item in (ours or globals()).items():
        foreign = not prefix and not (inspect.isclass(item) and item.__module__ == __name__)
        if name.startswith("_") or foreign:
            continue
        if not hasattr(real, name):
            yield prefix + name
        elif inspect.isclass(item):
            members = item.__members__ if issubclass(item, enum.Enum) else vars(item)
            yield from differences(getattr(real, name), members, f"{prefix}{name}.")
        elif inspect.isfunction(item) and list(inspect.signature(item).parameters) not in _overloads(real, name):
            yield f"{prefix}{name}{inspect.signature(item)}"


def _overloads(owner, name):
    """pybind11 gives signatures only in docstrings."""
    signatures = re.findall(rf"^(?:\d+\. )?{name}\((.*)\) ->", getattr(owner, name).__doc__, re.MULTILINE)
    return [re.findall(r"(?:^|, )(\w+): ", signature) for signature in signatures]
