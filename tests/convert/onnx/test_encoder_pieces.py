"""An encoder's pieces against transformers, and the comparison that every conversion must pass."""

import re

import pytest
import torch

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg_convert.conversion import convert
from mtnlg_convert.onnx import lowering
from mtnlg_serve import LLM
from support import tiny
from support.onnx_ranks import ENCODER_BATCH, Ranks, load_evaluator, relative_error


@pytest.mark.parametrize(
    ("kind", "tp", "pp"), [("bert", 1, 1), ("bert", 3, 2), ("megatron-bert", 2, 1), ("distilbert", 1, 2)]
)
def test_any_layout_gives_transformers_states_for_texts_of_unequal_lengths(berts, tmp_path, kind, tp, pp):
    folder, expected = berts(kind)
    convert(folder, tmp_path / "out", to="tensorrt", tp=tp, pp=pp)
    ranks, rows = Ranks(tmp_path / "out"), [0, 37, 38, 64]
    torch.testing.assert_close(ranks.states(), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        ranks.states(ENCODER_BATCH._replace(output_indices=rows)), expected[rows], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("kind", "dtype", "quantize", "tolerance"),
    [("bert", "fp16", None, 0.005), ("megatron-bert", "bf16", None, 0.04), ("bert", "fp16", "int4", 0.5)],
)
def test_lower_precisions_are_within_rounding_and_the_converter_says_how_far(
    berts, tmp_path, kind, dtype, quantize, tolerance
):
    folder, expected = berts(kind)
    said = convert(folder, tmp_path / "out", to="tensorrt", tp=2, dtype=dtype, quantize=quantize)
    error = relative_error(Ranks(tmp_path / "out", load_evaluator).states(), expected)
    assert 1e-4 < error < tolerance
    assert float(re.findall(r"\d\.\de-\d+", said)[-1]) == pytest.approx(error, rel=0.5)


def test_a_converted_folder_answers_as_its_source_does(berts, tmp_path):
    folder, context, answers = berts("bert")[0], tiny.TEXT[:90], []
    convert(folder, tmp_path / "out", to="tensorrt")
    assert find_model(tmp_path / "out").config == find_model(folder).config
    for model, backend in ((folder, "torch"), (tmp_path / "out", "onnxruntime")):
        with LLM(model, backend=backend, threads=torch.get_num_threads()) as llm:
            answers.append((llm.answer(context, "What is it?"), llm.embed([context, "it"])))
    assert answers[0][0] == answers[1][0]
    torch.testing.assert_close(answers[0][1], answers[1][1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_model_that_overflows_fp16_is_refused_and_converts_to_bf16(tmp_path, kind):
    model = (tiny.save_hf_bert if kind == "bert" else tiny.save_hf_model)(
        tmp_path / "hf", kind=kind, num_hidden_layers=1
    )
    for name, weight in model.requires_grad_(False).named_parameters():
        if re.search(r"(mlp.(up|down)_proj|(intermediate|\d.output).dense).weight", name):
            weight *= 400  # Each weight still fits.
    model.save_pretrained(tmp_path / "hf")
    with pytest.raises(MtnlgError, match=r"In fp16, the ONNX pieces .* NaN or infinity\. Convert with --dtype bf16"):
        convert(tmp_path / "hf", tmp_path / "out", to="tensorrt", dtype="fp16")
    assert [path.name for path in tmp_path.iterdir()] == ["hf"]
    assert "The ONNX pieces match the source model" in convert(
        tmp_path / "hf", tmp_path / "out", to="tensorrt", dtype="bf16"
    )


def test_pieces_that_ignore_the_segments_are_refused(berts, tmp_path, monkeypatch):
    lookup = lowering.Lowering._lookup

    def first_segment_only(self, ids, layer):
        return lookup(self, self._builder.op("Sub", ids, ids) if "segments" in layer.name else ids, layer)

    monkeypatch.setattr(lowering.Lowering, "_lookup", first_segment_only)
    with pytest.raises(MtnlgError, match=r"differ from the source model: they give an error of .* 0\.001 is allowed"):
        convert(berts("bert")[0], tmp_path / "out", to="tensorrt")
