"""What the ONNX pieces compute, against transformers, and what their folder holds."""

import json
import shutil
from functools import partial

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.model.attention import CausalBatch
from mtnlg.model.linear import ModelContext
from mtnlg.model.transformer import Model
from mtnlg.onnx.manifest import Conversion
from mtnlg.weights.quantization import INT4_GROUP, QuantizedShard
from mtnlg.weights.safetensors_io import read_header
from mtnlg_convert.conversion import convert
from support import tiny
from support.cpu_models import RandomModel
from support.onnx_ranks import PARTS, Ranks, load_evaluator, relative_error, save_pieces, states_of

FIXTURE = tiny.ROOT / "tests" / "fixtures" / "pieces-v1"


@pytest.mark.parametrize(
    ("name", "tp", "pp"), [("gpt2", 1, 1), ("gpt2", 3, 2), ("llama", 1, 2), ("qwen2", 3, 3), ("mistral", 2, 1)]
)
def test_any_layout_gives_transformers_logits(saved, ids, tmp_path, name, tp, pp):
    folder, reference = saved(name)
    convert(folder, tmp_path / "out", to="tensorrt", tp=tp, pp=pp)
    ranks, expected = Ranks(tmp_path / "out"), reference(ids)
    torch.testing.assert_close(ranks.logits(ids), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(ranks.logits(ids[:9], torch.tensor([2, 8])), expected[[2, 8]], atol=1e-4, rtol=0)
    assert ranks.logits(ids[:3], torch.tensor([], dtype=torch.long)).shape == (0, 301)


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (3, 2)])
def test_every_dense_part_is_as_in_the_model_definition(ids, tmp_path, name, tp, pp):
    model, rows = RandomModel(PARTS[name]), torch.tensor([2, 29])
    ranks = Ranks(save_pieces(model, tmp_path / "out", Conversion(tp, pp, "fp32", None)))
    for count in (30, 70):  # On either side of longrope's original context.
        expected = model.torch_logits(ids[:count].tolist())[rows]
        torch.testing.assert_close(ranks.logits(ids[:count], rows), expected, atol=1e-4, rtol=0)


def test_experts_are_refused_by_name(tmp_path):
    model = RandomModel(PARTS["gemma"].model_copy(update={"experts": 3, "experts_per_token": 2}))
    with pytest.raises(MtnlgError, match=r"ONNX export does not support the model's experts: 3\. Use .* cuda back end"):
        save_pieces(model, tmp_path / "out", Conversion(1, 1, "fp32", None))


@pytest.mark.parametrize(("name", "tp"), [("gpt2", 2), ("llama", 3)])
def test_quantized_pieces_hold_the_whole_matrices_rounding(saved, ids, tmp_path, name, tp):
    convert(saved(name)[0], tmp_path / "out", to="tensorrt", tp=tp, pp=2, quantize="int4")
    source = find_model(tmp_path / "out")
    model = Model(ModelContext(source.config)).load(source.weights()).requires_grad_(False)
    for key, layer in model.named_modules():
        if key.endswith(("qkv", "attention_output", "mlp_up", "mlp_down")):
            chunks = list(QuantizedShard(source.weights(), f"{key}.weight", 1, 0, "int4").chunks())
            values, scales = torch.cat([rows.values for rows in chunks]), torch.cat([rows.scales for rows in chunks])
            rounded = values * scales.repeat_interleave(INT4_GROUP, 1)
            layer.weight = torch.nn.Parameter(rounded[:, : layer.weight.shape[1]], requires_grad=False)
    expected = model(ids, CausalBatch(1, len(ids)))
    torch.testing.assert_close(Ranks(tmp_path / "out").logits(ids), expected, atol=1e-4, rtol=0)
    assert relative_error(expected, saved(name)[1](ids)) > 1e-3


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 0.005), ("bf16", 0.04)])
def test_16_bit_pieces_are_within_rounding(saved, ids, tmp_path, name, dtype, tolerance):
    folder, reference = saved(name)
    convert(folder, tmp_path / "out", to="tensorrt", tp=2, dtype=dtype)
    ranks = Ranks(tmp_path / "out", load_evaluator) if dtype == "bf16" else Ranks(tmp_path / "out")
    assert 1e-4 < relative_error(logits := ranks.logits(ids), reference(ids)) < tolerance
    assert (logits != logits.half()).float().mean() > 0.9  # They were never rounded to 16 bits.


@pytest.mark.parametrize(
    ("kind", "table"),
    [
        ("gpt2", "transformer.wte"),
        ("llama", "model.embed_tokens"),
        ("bert", "embeddings.word_embeddings"),
        ("megatron-bert", "embeddings.word_embeddings"),
    ],
)
def test_fp16_survives_activations_whose_squares_overflow_it(ids, tmp_path, kind, table):
    is_bert, outliers = "bert" in kind, torch.tensor([300.0, -320, 900, 280])
    if is_bert:
        model = tiny.save_hf_bert(tmp_path / "hf", "Model", kind).requires_grad_(False)
        for layer in model.encoder.layer:  # A post-norm model's would otherwise end at its first norm.
            layer.output.dense.bias[4:8] = outliers
    else:
        model = tiny.save_hf_model(tmp_path / "hf", kind, tie_word_embeddings=False).requires_grad_(False)
    model.get_submodule(table).weight[:, :4] = outliers
    model.save_pretrained(tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "out", to="tensorrt", dtype="fp16")
    ids[-5:] = 0  # As in a padded step.
    # onnxruntime widens most fp16 operators by itself, which would hide the overflow.
    ranks = Ranks(tmp_path / "out", load_evaluator)
    found, expected = (ranks.states(), states_of(model)) if is_bert else (ranks.logits(ids), model(ids[None]).logits[0])
    assert relative_error(found, expected) < 0.005
    for path in (tmp_path / "out").glob("*.onnx"):
        graph = onnx.shape_inference.infer_shapes(onnx.load(path), check_type=True, strict_mode=True).graph
        types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        norms = [node for node in graph.node if node.op_type in ("LayerNormalization", "ReduceMean")]
        assert norms and {types[node.output[0]] for node in norms} == {onnx.TensorProto.FLOAT}
        assert all(np.abs(onnx.numpy_helper.to_array(tensor)).max() < 65504 for tensor in graph.initializer)


def test_the_folder_is_a_checkpoint_that_standard_graphs_point_into(saved, tmp_path):
    out, original = tmp_path / "out", find_model(saved("qwen2")[0]).weights()
    convert(saved("qwen2")[0], out, to="tensorrt", tp=3, pp=2, dtype="fp16", quantize="int4")
    (out / "engines").mkdir(exist_ok=True)
    tensors = safetensors.torch.load_file(out / "pp000-tp001-int4.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {torch.uint8}
    convert(saved("qwen2")[0], out, to="tensorrt", tp=3, pp=2, dtype="fp16", overwrite=True)
    assert len(list(out.glob("*.safetensors"))) == 6
    for path in out.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert path.stat().st_size < 4000
    weights = find_model(out).weights()
    assert torch.equal(weights.read("blocks.1.qkv.weight"), original.read("blocks.1.qkv.weight").half())
    assert torch.equal(weights.read("head.norm.weight"), original.read("head.norm.weight"))
    convert(out, tmp_path / "plain")
    assert find_model(tmp_path / "plain").pieces is None


def test_buffers_do_not_grow_with_depth(tmp_path):
    def buffers(layers):
        tiny.save_hf_model(tmp_path / f"hf{layers}", n_layer=layers)
        convert(tmp_path / f"hf{layers}", tmp_path / f"out{layers}", to="tensorrt", tp=2)
        return {buffer.data_ptr() for buffer in Ranks(tmp_path / f"out{layers}").stages[0][0]._buffers.values()}

    assert len(buffers(2)) == len(buffers(5))


@pytest.mark.parametrize("folder", [FIXTURE, FIXTURE.with_name("pieces-v2")], ids=["1", "2"])
def test_every_version_still_runs(folder):
    expected = json.loads((folder / "expected.json").read_text())
    logits = Ranks(folder).logits(torch.tensor(expected["ids"]))
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-4, rtol=0)


def flip_bit(path, key=None):
    content = bytearray(path.read_bytes())
    content[read_header(path)[key].offset if key else -1] ^= 1
    path.write_bytes(content)


def replace(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("pp000-tp001-int8.safetensors", flip_bit, "int8.safetensors: blocks.0.mlp_down.weight fails its checksum"),
        ("pp000-tp000.safetensors", partial(flip_bit, key="weight/head.norm.weight[0:8]"), "norm.* fails its"),
        ("pp000-tp000-001.onnx", flip_bit, "001.onnx fails its checksum"),
        ("pp000-tp000-001.onnx", lambda path: path.unlink(), "001.onnx is missing"),
        ("pieces.json", replace('"version":1', '"version":3'), "version 3, .* Upgrade mtnlg"),
        ("pieces.json", replace('"tp":2', '"tp":3'), "2 programs for --tp 3"),
        ("pieces.json", replace('"inputs":["inputs"]', '"inputs":["x"]'), "x is read before it is made"),
        ("pieces.json", replace('"file":"', '"file":"../'), "is damaged: .*file"),
    ],
)
def test_damage_is_named(tmp_path, file, damage, message):
    damage(shutil.copytree(FIXTURE, tmp_path / "copy") / file)
    with pytest.raises(MtnlgError, match=message):
        Ranks(tmp_path / "copy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "hf", "quantize": "int8"}, "--to hf writes only floating-point weights"),
        ({"to": "tensorrt", "quantize": "int8"}, "in int4, and not in int8. Use --quantize int4, or drop --to"),
        ({"to": "hf", "engines_for": "sm_80"}, "Only --to tensorrt takes --engines-for"),
        ({"to": "tensorrt", "engines_for": "sm_90"}, "builds for .*sm_80.* and not for sm_90"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(MtnlgError, match=message):
        convert(FIXTURE, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
