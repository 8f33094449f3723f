import os
import subprocess
import sys

import pytest

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.presets import PRESETS
from mtnlg.utils import gpus
from mtnlg_serve.backends import registry
from mtnlg_serve.executor.memory_budget import cache_tokens
from mtnlg_serve.executor.step_size import gpu_step_tokens
from mtnlg_serve.settings import Settings

A100_FREE = int(78.7 * 2**30)
MT_NLG = [PRESETS["mt-nlg-530b"]]


@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_a_gpu_back_end_without_a_gpu_says_so_in_one_line_and_without_torch(backend, gpt):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = "import sys; sys.modules['torch'] = None; from mtnlg_serve.cli import main; main()"
    command = [sys.executable, "-c", script, gpt[0], "--backend", backend, "--port", "0"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"The {backend} back end needs an NVIDIA GPU" in done.stderr


def test_a_gpu_gets_the_cuda_back_end_or_is_told_what_is_missing(gpt, monkeypatch):
    def choose(**given):
        return registry.choose_backend(Settings(**given), True, find_model(gpt[0]))

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert choose(quantize="int4") == registry.BackendChoice("cuda", True, None, "int4")
    assert not choose(backend="cpu").on_gpu
    with pytest.raises(MtnlgError, match="mtnlg-convert"):
        choose(backend="tensorrt")
    with pytest.raises(MtnlgError, match="cuda back end does not take --kernels"):
        choose(backend="cuda", kernels="avx2")
    lacks = {"sysconfig.get_path": "Install python3", "shutil.which": "Install gcc", "find_spec": "pip install triton"}
    monkeypatch.delenv("CPATH", raising=False)
    for missing, fix in lacks.items():
        monkeypatch.setattr(f"{gpus.__name__}.{missing}", lambda name: None)
        assert (choose().name, fix in choose().warning) == ("torch", True)
        with pytest.raises(MtnlgError, match=fix):
            choose(backend="cuda")


def test_steps_suit_the_card_and_leave_most_of_the_cache():
    h100, a100 = gpus.GpuInfo("H100", 80 << 30, 90), gpus.GpuInfo("A100", 80 << 30, 80)
    small, settings = [PRESETS["gpt2-124m"]], Settings(tp=8, quantize="int8")
    assert [gpu_step_tokens(small, Settings(), "bf16", A100_FREE, card) for card in (h100, a100)] == [8192, 2048]
    tokens = gpu_step_tokens(MT_NLG, settings, "bf16", A100_FREE, h100)
    least, chosen, larger = (
        cache_tokens(MT_NLG, settings.model_copy(update={"step_tokens": size}), "bf16", A100_FREE, on_gpu=True)
        for size in (512, tokens, 2 * tokens)
    )
    assert 512 < tokens < 8192 and chosen >= 0.9 * least > larger
    assert gpu_step_tokens(MT_NLG, Settings(), "bf16", A100_FREE, h100) == 512  # Loading says that it does not fit.


def test_530b_fits_sixteen_80_gb_cards_in_bf16_and_eight_in_int8():
    with pytest.raises(MtnlgError, match=r"take 123\.\d GiB in bf16 on each GPU.*With --quantize int8"):
        cache_tokens(MT_NLG, Settings(tp=8), "bf16", A100_FREE, on_gpu=True)
    for settings, layers in [(Settings(tp=8, pp=2), 53), (Settings(tp=8, quantize="int8"), 105)]:
        tokens = cache_tokens(MT_NLG, settings, "bf16", A100_FREE, on_gpu=True)
        weights = layers * 12 * 20480**2 / 8 * (1 if settings.quantize else 2)
        cache = tokens * layers * 2 * 20480 / 8 * 2
        assert 0.88 * A100_FREE < weights + cache < 0.95 * A100_FREE


def test_the_fullest_gpu_may_be_a_middle_stage_with_all_of_its_experts():
    sizes = {"layers": 3, "hidden": 4096, "heads": 32, "context": 512, "vocab": 1000, "ffn": 8192}
    config = ModelConfig(family="llama", experts=512, dense_layers=(0, 2), **sizes)
    with pytest.raises(MtnlgError, match=r"take 96\.1 GiB"):  # 512 x 3 x 4,096 x 8,192 x 2 bytes, and attention's.
        cache_tokens([config], Settings(pp=3), "bf16", A100_FREE, on_gpu=True)
    assert cache_tokens([config], Settings(pp=3, tp=2), "bf16", A100_FREE, on_gpu=True)


def test_hosts_share_the_weights_and_the_cache():
    settings, config = Settings(tp=2, pp=2, max_sequences=1), [PRESETS["turing-nlg-17b"]]
    with pytest.raises(MtnlgError, match="does not fit"):
        cache_tokens(config, settings, "bf16", 20 << 30, on_gpu=False)
    assert cache_tokens(config, settings, "bf16", 20 << 30, on_gpu=False, hosts=2) == 1024
