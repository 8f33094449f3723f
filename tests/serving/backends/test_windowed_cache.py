"""Each back end, under the engine, in a KV cache too small for its sequences unless windows free their blocks."""

import os

import pytest
import torch

from mtnlg.config import ModelConfig
from mtnlg.model.kv_cache import cache_layout
from mtnlg_serve.backends.base import BackendOptions, RankInfo
from mtnlg_serve.backends.cpu.backend import CpuBackend
from mtnlg_serve.backends.cuda import input_buffers
from mtnlg_serve.backends.cuda.backend import CudaBackend
from mtnlg_serve.backends.reference.backend import TorchBackend
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.scheduler import SchedulerConfig
from support.cpu_models import RandomModel, random_tokens
from support.fake_backend import make_request, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on the NaNs in freed blocks.
_SIZES = {"family": "llama", "hidden": 32, "heads": 2, "kv_heads": 1, "context": 170, "vocab": 131, "window": 19}
MODELS = {
    "all windowed": ModelConfig(layers=2, **_SIZES),
    "mixed": ModelConfig(layers=3, full_attention_layers=(1,), **_SIZES),
}
BACKENDS = {"torch": TorchBackend, "cpu": CpuBackend, "cuda": CudaBackend}


def spoil(backend, block):
    if isinstance(backend, CpuBackend):
        backend._cache._blocks[block] = 255
    elif isinstance(backend, TorchBackend):
        backend._cache.unflatten(2, (-1, 16))[:, :, block] = torch.nan
    else:
        backend._cache[:, :, block] = torch.nan


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, shape) for name in ("torch", "cpu") for shape in MODELS),
        pytest.param(
            "cuda", "mixed", marks=pytest.mark.slow if os.environ.get("TRITON_INTERPRET") else pytest.mark.gpu
        ),
    ],
)
def test_no_back_end_reads_a_freed_block(name, shape, monkeypatch):
    monkeypatch.setattr(input_buffers, "BUCKETS", (2,))
    model, layout = RandomModel(MODELS[shape]), cache_layout(MODELS[shape])
    count = layout.num_blocks(100) + 2 * layout.groups
    assert count < 7 * layout.groups  # What one sequence would take in full layers.
    options = BackendOptions("fp32", None, torch.get_num_threads(), (), count, 40, cache_layout=layout, max_sequences=2)
    backend = BACKENDS[name](model, options, RankInfo())
    engine = Engine(backend, SchedulerConfig(count, 40, 2, False, cache_layout=layout))

    def spoil_free_blocks():
        for block in engine.scheduler._tables.blocks._free:
            spoil(backend, block)

    request = make_request(random_tokens(97), max_tokens=3, n=2, logprobs=True, prompt_logprobs=True)
    for result in run(engine, [request], spoil_free_blocks).values():
        tokens = request.prompt + result["tokens"]
        expected = model.torch_logits(tokens).log_softmax(1)[range(99), tokens[1:]]
        found = [logprob for logprob, _ in result["prompt_logprobs"] + result["logprobs"]]
        assert found == pytest.approx(expected.tolist(), abs=1e-4)
