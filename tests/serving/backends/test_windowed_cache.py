"""Each back end, under the engine, in a KV cache too small for its sequences unless windows free their blocks."""

import os
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from mtnlg.config import ModelConfig
from mtnlg.model.kv_cache import cache_layout
from mtnlg_serve import LLM
from mtnlg_serve.backends.base import BackendOptions, RankInfo
from mtnlg_serve.backends.cpu.backend import CpuBackend
from mtnlg_serve.backends.cuda import tiling
from mtnlg_serve.backends.cuda.backend import CudaBackend
from mtnlg_serve.backends.reference.backend import TorchBackend
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.scheduler import SchedulerConfig
from support.cpu_models import RandomModel, random_tokens
from support.fake_backend import make_request, run
from support.model_types import save_decoder
from support.served_logits import PROMPT, servable

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on the NaNs in freed blocks.
_SIZES = {"family": "llama", "hidden": 32, "heads": 2, "kv_heads": 1, "context": 170, "vocab": 131, "window": 19}
MODELS = {
    "all windowed": ModelConfig(layers=2, **_SIZES),
    "mixed": ModelConfig(layers=3, full_attention_layers=(1,), **_SIZES),
    "two stages": ModelConfig(layers=9, full_attention_layers=(2, 5, 8), **_SIZES),
}
BACKENDS = {"torch": TorchBackend, "cpu": CpuBackend, "cuda": CudaBackend}


def chained(first, last):
    def copy_block(source, target):
        first.copy_block(source, target)
        last.copy_block(source, target)

    def forward(batch):
        return last.forward(batch, first.hidden_states(batch))

    return SimpleNamespace(group=last.group, ids=last.ids, forward=forward, copy_block=copy_block)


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
    monkeypatch.setattr(tiling, "BUCKETS", (2,))
    pp = 2 if shape == "two stages" else 1
    model, layout = RandomModel(MODELS[shape]), cache_layout(MODELS[shape], pp)
    count = layout.num_blocks(100) + 2 * layout.groups
    assert count < 7 * layout.groups  # What one sequence would take in full layers.
    options = BackendOptions("fp32", None, torch.get_num_threads(), (), count, 40, cache_layout=layout, max_sequences=2)
    stages = [BACKENDS[name](model, options, RankInfo(stage=stage, stages=pp)) for stage in range(pp)]
    engine = Engine(
        chained(*stages) if pp > 1 else stages[0], SchedulerConfig(count, 40, 2, False, cache_layout=layout)
    )

    def spoil_free_blocks():
        for stage, block in product(stages, engine.scheduler._tables.blocks._free):
            spoil(stage, block)

    request = make_request(random_tokens(97), max_tokens=3, n=2, logprobs=True, prompt_logprobs=True)
    for result in run(engine, [request], spoil_free_blocks).values():
        tokens = request.prompt + result["tokens"]
        expected = model.torch_logits(tokens).log_softmax(1)[range(99), tokens[1:]]
        found = [logprob for logprob, _ in result["prompt_logprobs"] + result["logprobs"]]
        assert found == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3_text", {"backend": "onnxruntime"}),
        ("gemma3_text", {"backend": "cpu", "draft_model": True}),
        ("phi3", {"backend": "cpu", "speculate": True}),
        ("phi3", {"backend": "torch", "overlap": True}),
    ],
    ids=str,
)
def test_a_reply_that_is_longer_than_the_cache_is_that_of_transformers(tmp_path, name, settings):
    """Phi-3's also passes longrope's original context."""
    model, prompts = save_decoder(tmp_path / name, name), [PROMPT[:20], PROMPT]
    folder = servable(tmp_path / name, settings["backend"], 1, tmp_path / "pieces")
    settings = {key: str(folder) if key == "draft_model" else value for key, value in settings.items()}
    with LLM(folder, threads=torch.get_num_threads(), dtype="fp32", cache_tokens=48, **settings) as llm:
        replies = llm.generate(prompts, max_tokens=45, temperature=0)
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=45, do_sample=False, use_cache=False)
        assert prompt + reply.token_ids == expected[0].tolist()
