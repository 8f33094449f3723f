"""What each command does on a host with GPUs. The driver's files and torch's answers are stand-ins."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.utils import gpus
from mtnlg_convert.conversion import convert
from mtnlg_serve import LLM, demo
from mtnlg_serve.executor import build_engine
from mtnlg_train.config.recipe_file import read_recipe
from mtnlg_train.devices import choose_accelerator
from mtnlg_train.job import plan_job
from mtnlg_train.run.folder import RunFolder
from support import tiny

H100 = SimpleNamespace(name="H100", total_memory=80 << 30, major=9, minor=0)
T4 = SimpleNamespace(name="T4", total_memory=16 << 30, major=7, minor=5)
V100 = SimpleNamespace(name="V100", total_memory=32 << 30, major=7, minor=0)
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny.save_hf_model(folder := tmp_path_factory.mktemp("model"), n_layer=1)
    return folder


@pytest.fixture
def host(tmp_path, monkeypatch):
    def have(*cards, device="nvidiactl", cuda="13.0", hip=None, driver=(13, 0), error=None):
        def init():
            if error:
                raise RuntimeError(error)

        for name, text in {
            f"dev/{device}": "",
            "version.py": f"debug = False\ncuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}",
            **({"proc/driver/nvidia/version": "NVRM version: Kernel Module  550.54.15  Tue"} if error else {}),
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.delenv("TRITON_INTERPRET")
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")  # So that it is put back.
        monkeypatch.setattr(gpus, "_ROOT", tmp_path)
        monkeypatch.setattr(gpus, "_driver_cuda", lambda: driver)
        monkeypatch.setattr(gpus, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "__init__.py"))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: cards[index])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13)
        for user in ("mtnlg_train.job", "mtnlg_train.devices", "mtnlg_serve.demo"):  # A subprocess has no stand-ins.
            monkeypatch.setattr(f"{user}.probe_gpus", gpus.start_gpus)

    return have


@pytest.fixture
def job(model, tmp_path):
    (tmp_path / "a.txt").write_text(tiny.TEXT[:9000])
    (tmp_path / "a.yaml").write_text(f"{{model: {model}, data: {tmp_path}/a.txt, data_cache: {tmp_path}/c, steps: 1}}")
    return lambda *overrides: plan_job(read_recipe(tmp_path / "a.yaml", overrides), None)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, True),
        ({"cuda": None}, False),
        ({"device": "kfd"}, False),
        ({"device": "kfd", "cuda": None, "hip": "7.0"}, True),
        ({"device": "dxg"}, True),
        ({"device": "dxg", "driver": None}, False),
        ({"device": "null"}, False),
    ],
)
def test_a_gpu_takes_a_driver_and_a_torch_of_one_kind(host, machine, expected):
    host(**machine)
    assert gpus.may_have_gpu() == expected


def test_an_old_driver_stops_every_command_and_the_cpu_can_be_asked_for(host, model, job, tmp_path, monkeypatch):
    host(H100, driver=(12, 4), error=TOO_OLD)
    said = r"too old.* driver is 550\.54\.15, for CUDA 12\.4.* R580 .*\+cu126 .* CUDA_VISIBLE_DEVICES= "
    commands = (lambda: LLM(model), job, lambda: convert(model, tmp_path / "out", to="tensorrt"))
    for command in (*commands, lambda: demo.main(tmp_path)):
        with pytest.raises(MtnlgError, match=said):
            command()
    assert "cpu" in repr(LLM(model, backend="cpu", threads=1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "fp32" in repr(LLM(model, threads=1))
    assert (job().recipe.precision, choose_accelerator(4)) == ("fp32", "cpu")


def test_a_card_that_torch_was_not_built_for_is_named(host):
    host(V100)
    with pytest.raises(MtnlgError, match=r"no kernels for the V100 \(sm_70\).*\+cu126"):
        gpus.start_gpus()


def test_the_probe_brings_back_another_process_s_gpus_or_its_error(host, monkeypatch):
    def probe(script):
        monkeypatch.setattr(subprocess, "run", lambda _, **options: run([sys.executable, *script], **options))
        return gpus.probe_gpus.__wrapped__()

    run = subprocess.run
    host()
    assert probe(["-c", "print('noise'); print('[[\"H100\", 8, 90]]')"]) == [gpus.GpuInfo("H100", 8, 90)]
    with pytest.raises(MtnlgError, match=r"^refused$"):
        probe(["-c", "print('\"refused\"')"])
    with pytest.raises(MtnlgError, match=r"\(crashed\).* driver .* CUDA_VISIBLE_DEVICES="):
        probe(["-c", "raise SystemExit('crashed')"])
    monkeypatch.setattr(gpus, "may_have_gpu", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert probe(["-m", gpus.__name__]) == []


@pytest.mark.parametrize(
    ("card", "half", "backend", "step"), [(H100, "bf16", "cuda", 8192), (T4, "fp16", "torch", 512)]
)
def test_fp32_weights_get_16_bits_that_the_card_has(host, model, job, tmp_path, monkeypatch, card, half, backend, step):
    def served(**settings):
        def stop(choice, source, options, rank_info):
            raise StopIteration((choice.name, options.dtype, options.step_tokens))

        monkeypatch.setattr(build_engine, "build_backend", stop)
        monkeypatch.setattr("mtnlg_serve.backends.cuda.device.free_gpu_memory", lambda _: card.total_memory)
        with pytest.raises(StopIteration) as stopped:
            LLM(model, **settings)
        return stopped.value.value

    host(card)
    assert served() == (backend, half, step)
    assert served(dtype="fp32", step_tokens=512) == (backend, "fp32", 512)
    assert [job(*given).recipe.precision for given in ([], ["precision=fp32"])] == [half, "fp32"]
    convert(model, tmp_path / "out", to="tensorrt")
    assert find_model(tmp_path / "out").pieces.dtype == half


def test_a_released_run_keeps_its_precision_on_a_gpu_and_bf16_needs_ampere(host, job, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests/fixtures/run-v1", tmp_path / "old"))
    Path("bare.yaml").write_text(Path("run/recipe.yaml").read_text().replace("precision: fp32\n", ""))
    host(T4)
    for given, expected in (([], "fp32"), (["precision=fp16"], "fp16")):
        raw = read_recipe(Path("bare.yaml"), [f"data_cache={tmp_path}/cache", *given])
        assert plan_job(raw, RunFolder(Path("run"))).recipe.precision == expected
    assert job("loss_scale=8").recipe.precision == "fp16"
    with pytest.raises(MtnlgError, match="Add precision=fp16"):
        job("precision=bf16")


@pytest.mark.parametrize(("count", "accelerator"), [(1, "cpu"), (8, "cuda")])
def test_the_demo_s_layout_starts_with_any_number_of_gpus(host, tmp_path, monkeypatch, count, accelerator):
    host(*[H100] * count)
    monkeypatch.setattr(demo, "run", lambda *_: sys.exit(choose_accelerator(demo.RANKS)))
    with pytest.raises(SystemExit, match=accelerator):
        demo.main(tmp_path)


def test_the_other_tests_see_no_gpu():
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["TRITON_INTERPRET"]) == ("", "1")
