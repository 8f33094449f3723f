"""The real tensorrt-rtx, which builds with no GPU, and the real TensorRT 11 bindings, which give their names."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto, helper

from mtnlg.errors import MtnlgError
from mtnlg.onnx.manifest import Conversion
from mtnlg.onnx.trt_builder import DECODER_SIZES, Builder
from mtnlg.onnx.trt_library import RTX, load_library
from mtnlg_convert.conversion import convert
from mtnlg_convert.engine_workers import build_ranks, building_on
from support import stand_in_tensorrt, tiny
from support.cpu_models import RandomModel
from support.onnx_ranks import PARTS, save_pieces

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "tp", "dtype", "quantize"),
    [
        ("gpt2", 1, "fp32", None),
        ("gpt2", 2, "fp16", "int4"),
        ("llama", 1, "fp32", "int4"),
        ("llama", 1, "bf16", None),
        ("llama", 1, "bf16", "int4"),
        ("bert", 2, "bf16", None),
        ("bert", 1, "fp16", None),
        ("megatron-bert", 1, "fp32", "int4"),
    ],
)
def test_every_piece_builds_for_sm_80(tmp_path, kind, tp, dtype, quantize):
    """Each type with each quantization."""
    save = tiny.save_hf_bert if "bert" in kind else tiny.save_hf_model
    save(tmp_path / "hf", kind=kind, **{"n_layer" if kind == "gpt2" else "num_hidden_layers": 1})
    out = tmp_path / "out"
    said = convert(tmp_path / "hf", out, to="tensorrt", tp=tp, dtype=dtype, quantize=quantize, engines_for="sm_80")
    pieces = sorted(path.stem for path in out.glob("*.onnx"))
    assert pieces == sorted(path.stem for path in (out / "engines").glob("*.plan"))
    assert f"Built {len(pieces)} engines" in said
    record = json.loads((out / "engines" / "pp000-tp000-000.json").read_text())
    assert (record["gpu"], record["library_version"]) == ("sm_80", load_library(RTX).api.__version__)
    assert record["inputs"]["inputs"] == [4096 if "bert" in kind else 512]


def test_every_dense_part_builds_and_a_worker_builds_its_own_ranks(tmp_path):
    library = load_library(RTX)
    for name, config in PARTS.items():
        one_layer = {"layers": 1, "full_attention_layers": (), "nope_layers": ()}
        conversion = Conversion(2 if name == "olmo" else 1, 1, "bf16", None)
        out = save_pieces(RandomModel(config.model_copy(update=one_layer)), tmp_path / name, conversion)
        with building_on(range(1, conversion.tp), out, library, "sm_80"):
            build_ranks(out, library, "sm_80", 0, conversion.tp)
        assert {path.stem for path in out.glob("*.onnx")} == {path.stem for path in out.glob("engines/*.plan")}


def save_sum(path, types, used):
    inputs = [helper.make_tensor_value_info(name, kind, ["tokens", 8]) for name, kind in zip("ab", types, strict=True)]
    output = helper.make_tensor_value_info("sum", types[0], ["tokens", 8])
    graph = helper.make_graph([helper.make_node("Add", list(used), ["sum"])], "sum", inputs, [output])
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)
    return path


def test_an_unused_input_and_a_bad_graph_are_errors(tmp_path):
    builder, alike = Builder(load_library(RTX), "sm_80", DECODER_SIZES, "fp32"), [TensorProto.FLOAT] * 2
    with pytest.raises(MtnlgError, match=r"dropped an input of .*unused\.onnx.*Unused Input: b"):
        builder.build(save_sum(tmp_path / "unused.onnx", alike, "aa"))
    with pytest.raises(MtnlgError, match=r"could not parse .*mixed\.onnx: .*(Half|type)"):
        builder.build(save_sum(tmp_path / "mixed.onnx", [TensorProto.FLOAT, TensorProto.FLOAT16], "ab"))
    assert memoryview(builder.build(save_sum(tmp_path / "sound.onnx", alike, "ab"))).nbytes


COMPARE = """
import tensorrt_bindings as real
from support import stand_in_tensorrt as ours
ours.IExecutionContext.execute_async_v2 = lambda self, bindings: None
ours.IExecutionContext.set_aux_streams = lambda self, streams, count: None
print(real.__version__.split(".")[0], *ours.differences(real), sep="\\n")
"""


def test_the_stand_in_has_only_names_of_the_real_libraries(tmp_path):
    """The bindings import beside libraries that do nothing. Two planted errors must be all that differs."""
    rtx = load_library(RTX).api
    assert not list(stand_in_tensorrt.differences(rtx))
    bindings = next(Path(find_spec("tensorrt_bindings").origin).parent.glob("*.so"))
    symbols = subprocess.run(["nm", "-Du", bindings], capture_output=True, text=True, check=True).stdout.split()
    entries = [name for name in symbols if re.fullmatch(r"(create|get|init)\w*(Infer|Nv|Plugin)\w*", name)]
    (tmp_path / "empty.c").write_text("".join(f"long {name}(void) {{ return 0; }}\n" for name in entries))
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        subprocess.run(["cc", "-shared", "-fPIC", "empty.c", "-o", f"lib{name}.so.11"], cwd=tmp_path, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(tiny.ROOT / "tests")}
    result = subprocess.run([sys.executable, "-c", COMPARE], env=environment, capture_output=True, text=True)
    expected = ["11", "IExecutionContext.execute_async_v2", "IExecutionContext.set_aux_streams(self, streams, count)"]
    assert result.stdout.splitlines() == expected, result.stderr
