"""The engine cache and the TensorRT runner, against a stand-in runtime."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.model.attention import CausalBatch
from mtnlg.onnx import trt_engine_cache as engine_files
from mtnlg.onnx.manifest import INPUTS
from mtnlg.onnx.trt_engine_cache import EngineCache
from mtnlg.onnx.trt_library import load_library
from mtnlg.onnx.trt_runner import context_sizes
from mtnlg_convert.conversion import convert
from mtnlg_serve.backends.base import BackendOptions, EncoderForwardBatch, RankInfo
from mtnlg_serve.backends.onnx.tensorrt import load_engines
from mtnlg_serve.backends.parity import check_backend
from mtnlg_serve.backends.registry import BackendChoice, build_backend, choose_backend
from mtnlg_serve.executor.deployment import plan_deployment
from mtnlg_serve.settings import Settings, for_encoder
from support import stand_in_tensorrt as stand_in
from support import tiny
from support.onnx_ranks import ENCODER_BATCH, Ranks

FIXTURE = tiny.ROOT / "tests" / "fixtures" / "pieces-v1"
GPU = "NVIDIA A100 (sm_80)"


@pytest.fixture(autouse=True)
def _stand_in_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", stand_in)
    for name, empty in {"_failing": set(), "_built": [], "_scratch": set(), "_captures": []}.items():
        monkeypatch.setattr(stand_in, name, empty)
    answers = {
        "set_device": lambda device: None,
        "current_device": lambda: "cpu",
        "get_device_name": lambda device: "NVIDIA A100",
        "get_device_capability": lambda device: (8, 0),
        "current_stream": lambda: SimpleNamespace(cuda_stream=stand_in._STREAM, synchronize=lambda: None),
        "is_current_stream_capturing": stand_in._capturing,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    load_library.cache_clear()
    yield
    load_library.cache_clear()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "a model")


def prepare(folder, tokens=512):
    engines = EngineCache(folder, 0, 0)
    engines.prepare(load_library("tensorrt"), GPU, tokens)
    return engines


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "fp16"), ("llama", "fp32")])
def test_engines_are_built_at_first_start_and_run_as_the_pieces_do(saved, ids, tmp_path, capsys, name, dtype):
    out = tmp_path / "out"
    convert(saved(name)[0], out, to="tensorrt", tp=2, pp=2, dtype=dtype)
    shutil.rmtree(out / "engines", ignore_errors=True)
    ranks, sessions = Ranks(out, load_engines), Ranks(out)
    assert "pp001-tp001: 4 of 4 engines built" in capsys.readouterr().err
    for count, rows in [(70, None), (5, [4]), (70, [3, 69]), (64, None), (65, []), (1, [0])]:
        rows = None if rows is None else torch.tensor(rows, dtype=torch.long)
        torch.testing.assert_close(ranks.logits(ids[:count], rows), sessions.logits(ids[:count], rows))
    assert len(stand_in._scratch) == 4  # One for each rank.
    Ranks(out, load_engines)
    assert sorted(stand_in._built) == sorted(map(str, out.glob("*.onnx"))) and not capsys.readouterr().err


def test_the_converter_builds_where_there_is_a_gpu_and_a_failure_keeps_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    said = convert(FIXTURE, tmp_path / "out", to="tensorrt", dtype="fp32")
    assert f"with tensorrt 11.4.0 for {GPU}" in said and "The engines match the source model" in said
    stand_in._failing.add("build_serialized_network")
    Ranks(tmp_path / "out", load_engines, 16)
    with pytest.raises(MtnlgError, match=r"is whole but lacks engines.* reason of build_serialized_network"):
        convert(FIXTURE, tmp_path / "out", to="tensorrt", tp=2, overwrite=True)
    assert find_model(tmp_path / "out").pieces.tp == 2


def test_the_converter_refuses_engines_that_build_but_compute_wrongly(berts, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    run = stand_in.IExecutionContext._run
    monkeypatch.setattr(stand_in.IExecutionContext, "_run", lambda self: "tp001-002" in self._engine._path or run(self))
    with pytest.raises(MtnlgError, match=r"is whole, but .* In fp16, the engines differ from the source model"):
        convert(berts("bert")[0], tmp_path / "out", to="tensorrt", tp=2, dtype="fp16")


def test_no_step_makes_or_reshapes_a_context_and_any_can_be_captured(saved, ids, tmp_path):
    convert(saved("gpt2")[0], tmp_path / "out", to="tensorrt")
    driver = Ranks(tmp_path / "out", load_engines).stages[0][0]
    stand_in._failing.add("create_execution_context")  # The stand-in also refuses any change to one that has run.
    stand_in._captures.append([])
    driver(ids[:5], CausalBatch(1, 5))
    graph, piece = stand_in._captures.pop(), driver._program.pieces[0]
    assert len(graph) == len(driver._program.pieces)
    for count in (70, 3, 8, 66, 9):
        logits = driver(ids[:count], CausalBatch(1, count))
        torch.testing.assert_close(logits, saved("gpt2")[1](ids[:count]), atol=1e-4, rtol=0)
    output = driver._buffers[piece.outputs[0]]
    driver._buffers[INPUTS][:70] = ids.flip(0)
    driver._runner.run(piece, 69)
    expected = output[:8].clone()
    output.zero_()
    graph[0]()
    torch.testing.assert_close(output[:8], expected)
    assert not output[8:].any()
    assert context_sizes(512) == [1, 8, 16, 32, 64, 128, 192, 256, 384, 512]


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the stand-in runs on the CPU")
@pytest.mark.parametrize("is_encoder", [False, True])
@pytest.mark.slow
def test_the_cuda_back_end_drives_the_engines_and_they_pass_its_check(tmp_path, is_encoder):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 18}
    (tiny.save_hf_bert if is_encoder else partial(tiny.save_hf_model, kind="llama"))(tmp_path / "hf", **sizes)
    convert(tmp_path / "hf", tmp_path / "out", to="tensorrt", quantize="int4")
    source, rank_info, options = find_model(tmp_path / "out"), RankInfo(), BackendOptions("fp32", "int4", 1, (), 2, 16)
    choice = BackendChoice("tensorrt", False, "fp32", "int4")
    backend = build_backend(choice, source, options, rank_info)
    assert backend.description == "tensorrt (NVIDIA A100), fp32 with int4 weights"
    assert not EngineCache(source.folder, 0, 0).checked()
    check_backend(choice, backend, source, options, rank_info, asked=False)
    assert EngineCache(source.folder, 0, 0).checked()


def test_an_encoders_engines_take_the_servers_largest_step_and_name_another_version(berts, tmp_path):
    (folder, expected), out = berts("bert"), tmp_path / "out"
    convert(folder, out, to="tensorrt")
    for rank_tokens in (80, for_encoder(Settings(), find_model(out).config, on_gpu=True).step_tokens):
        ranks = Ranks(out, load_engines, rank_tokens)
    many = EncoderForwardBatch(
        *(list(numbers) * 9 for numbers in ENCODER_BATCH[:3]), output_indices=[0, 9 * 65 - 1]
    )  # For the other profile.
    torch.testing.assert_close(ranks.states(many), expected[[0, -1]], atol=1e-4, rtol=0)
    path = out / "engines" / "pp000-tp000-001.json"
    path.write_text(path.read_text().replace("11.4.0", "11.0.1"))
    with pytest.raises(MtnlgError, match=r"with tensorrt 11\.0\.1 .* 4096 tokens, and this is tensorrt 11\.4.* `rm -r"):
        Ranks(out, load_engines)


STATUSES = """create_network parse_from_file create_builder_config create_timing_cache set_timing_cache
add_optimization_profile build_serialized_network deserialize_cuda_engine create_execution_context
set_optimization_profile_async set_tensor_address set_input_shape execute_async_v3"""


@pytest.mark.parametrize("call", STATUSES.split())
def test_every_status_is_checked(folder, call):
    stand_in._failing.add(call)
    with pytest.raises(MtnlgError, match=f"tensorrt 11.4.0 could not .*: reason of {call}"):
        Ranks(folder, load_engines).logits(torch.tensor([1, 2]))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("library_version", "11.0.1", r"with tensorrt 11\.0\.1 on NVIDIA A100 .* this is tensorrt 11\.4\.0 on"),
        ("library", "tensorrt_rtx", "with tensorrt_rtx .* this is tensorrt 11"),
        ("gpu", "NVIDIA H100 (sm_90)", "on NVIDIA H100 .* this is .* on NVIDIA A100"),
        ("max_tokens", 79, "up to 79 tokens, and this is .* up to 80 tokens"),
        ("piece", "0", "built from another model"),
        ("checksum", "0", "fails its checksum"),
        ("version", 2, "from a newer mtnlg"),
    ],
)
def test_a_mismatch_says_what_differs_and_how_to_rebuild(folder, field, value, message):
    path = prepare(folder).folder / "pp000-tp000-000.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}))
    stand_in._failing.add("deserialize_cuda_engine")  # The refusal comes first.
    with pytest.raises(MtnlgError, match=f"{message}.* Run `rm -r '{folder}/engines'`"):
        Ranks(folder, load_engines)


def test_on_a_gpu_the_cuda_back_end_serves_the_int8_pieces_folder_as_it_was_converted(monkeypatch):
    monkeypatch.setattr("mtnlg_serve.executor.deployment.may_have_gpu", lambda: True)
    monkeypatch.setattr("mtnlg_serve.backends.registry._interpreting", lambda: False)
    settings = plan_deployment(FIXTURE, Settings(quantize=None)).settings
    choice = choose_backend(settings, True, find_model(FIXTURE))
    assert (choice.name, choice.quantize, settings.tp) == ("cuda", "int8", 2) and "not in int8" in choice.warning
    with pytest.raises(MtnlgError, match=r"not in int8\. Serve .* with --backend cuda --quantize int8"):
        plan_deployment(FIXTURE, Settings(backend="tensorrt"))


def test_a_side_file_of_version_1_is_read(folder):
    engines = prepare(folder)
    shutil.copy(FIXTURE.with_name("engine-v1.json"), engines.folder / "pp000-tp000-000.json")
    with pytest.raises(MtnlgError, match=r"built with tensorrt_rtx 1\.7\.1\.116 on sm_80, for steps of up to 512"):
        prepare(folder)


def test_racing_builders_share_the_work_and_a_stopped_one_is_resumed(folder):
    with ThreadPoolExecutor(4) as pool:
        engines, *_ = pool.map(prepare, [folder] * 4)
    assert len(stand_in._built) == len(engines.program.pieces)
    (engines.folder / "pp000-tp000-001.json").unlink()  # Killed between a plan and its side file.
    (engines.folder / "pp000-tp000-002.plan").rename(engines.folder / "pp000-tp000-002.plan.partial")
    stand_in._built.clear()
    prepare(folder)
    assert [path[-8:] for path in stand_in._built] == ["001.onnx", "002.onnx"]
    assert not list(engines.folder.glob("*.partial"))


def test_a_check_holds_until_an_engine_is_rebuilt(folder):
    prepare(folder)
    assert not EngineCache(folder, 0, 0).checked()
    EngineCache(folder, 0, 0).record_check()
    assert EngineCache(folder, 0, 0).checked() and not EngineCache(folder, 0, 1).checked()
    (folder / "engines" / "pp000-tp000-001.plan").unlink()
    prepare(folder)
    assert not EngineCache(folder, 0, 0).checked()


def test_a_read_only_folder_keeps_its_engines_and_checks_elsewhere(folder, tmp_path, monkeypatch):
    shipped = prepare(shutil.copytree(folder, tmp_path / "shipped")).folder.parent
    writable = engine_files._writable  # Permissions would not stop root.
    monkeypatch.setattr(engine_files, "_writable", lambda path: path.parent not in (folder, shipped) and writable(path))
    assert prepare(folder).folder.parent == tmp_path / "cache" and not (folder / "engines").exists()
    engines = prepare(shipped)
    engines.record_check()
    assert engines.folder == shipped / "engines" and engines.checked() and not list(engines.folder.glob("*.checked"))
    with pytest.raises(MtnlgError, match=r"up to 2048 tokens\. Set MTNLG_ENGINES to a new folder"):
        prepare(shipped, 2048)
    monkeypatch.setenv("MTNLG_ENGINES", str(tmp_path / "chosen"))
    assert prepare(shipped, 2048).folder.parent == tmp_path / "chosen"
