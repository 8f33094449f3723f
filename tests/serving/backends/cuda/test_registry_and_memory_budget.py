import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.presets import PRESETS
from mtnlg_serve.backends import registry
from mtnlg_serve.executor.memory_budget import cache_tokens
from mtnlg_serve.settings import Settings

A100_FREE = int(78.7 * 2**30)
MT_NLG = [PRESETS["mt-nlg-530b"]]


@pytest.mark.skipif(registry.may_have_gpu(), reason="needs a machine with no GPU")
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
    for missing, fix in [("shutil.which", "Install gcc"), ("find_spec", "pip install triton")]:
        monkeypatch.setattr(f"{registry.__name__}.{missing}", lambda name: None)
        assert (choose().name, fix in choose().warning) == ("torch", True)
        with pytest.raises(MtnlgError, match=fix):
            choose(backend="cuda")


@pytest.mark.parametrize(
    ("driver", "cuda", "hip", "visible", "expected"),
    [
        ("nvidiactl", "13.0", None, "0,1", True),
        ("nvidiactl", "13.0", None, "", False),
        ("nvidiactl", None, None, "0", False),
        ("kfd", "13.0", None, "0", False),
        ("kfd", None, "7.0", "0", True),
        ("dxg", None, None, "0", False),
        ("null", "13.0", None, "0", False),
    ],
)
def test_a_driver_that_torch_cannot_use_is_no_gpu(tmp_path, monkeypatch, driver, cuda, hip, visible, expected):
    (tmp_path / driver).touch()
    (tmp_path / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}")
    monkeypatch.setattr(registry, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "__init__.py"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert registry.may_have_gpu(tmp_path) == expected


def test_530b_fits_sixteen_80_gb_cards_in_bf16_and_eight_in_int8():
    with pytest.raises(MtnlgError, match=r"take 123\.\d GiB in bf16 on each GPU.*With --quantize int8"):
        cache_tokens(MT_NLG, Settings(tp=8), "bf16", A100_FREE, on_gpu=True)
    for settings, layers in [(Settings(tp=8, pp=2), 53), (Settings(tp=8, quantize="int8"), 105)]:
        tokens = cache_tokens(MT_NLG, settings, "bf16", A100_FREE, on_gpu=True)
        weights = layers * 12 * 20480**2 / 8 * (1 if settings.quantize else 2)
        cache = tokens * layers * 2 * 20480 / 8 * 2
        assert 0.88 * A100_FREE < weights + cache < 0.95 * A100_FREE


def test_hosts_share_the_weights_and_the_cache():
    settings, config = Settings(tp=2, pp=2, max_sequences=1), [PRESETS["turing-nlg-17b"]]
    with pytest.raises(MtnlgError, match="does not fit"):
        cache_tokens(config, settings, "bf16", 20 << 30, on_gpu=False)
    assert cache_tokens(config, settings, "bf16", 20 << 30, on_gpu=False, hosts=2) == 1024
