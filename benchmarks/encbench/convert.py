"""Convert an encoder to a peer's format, once. Runs in the peers' environment.

python -m encbench.convert MODEL FORMAT...
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoConfig, AutoModel

from encbench.engines import INPUTS, padded
from encbench.sentences import of_length, read_sentences
from encbench.settings import GLUE_VARIABLE
from genbench.convert import convert_all, converted
from genbench.paths import model_folder
from genbench.settings import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)  # Before any of the peers is imported.


def _plain_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """It divides where transformers 5 multiplies, which ONNX Runtime's optimizer would mistake for the mask."""
    weights = (query @ key.transpose(2, 3) / module.attention_head_size**0.5 + mask).softmax(-1)
    return (weights @ value).transpose(1, 2), None


AttentionInterface.register("plain", _plain_attention)


class MeanState(torch.nn.Module):
    """BERT with its mask in the form that the peers' optimizers recognise."""

    def __init__(self, model: str, attention: str, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(
            model_folder(model), attn_implementation=attention, add_pooling_layer=False, dtype=dtype
        )
        self.eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
        hidden = self.bert.embeddings(input_ids=ids, token_type_ids=segments)
        mask_bias = (1.0 - mask[:, None, None, :].to(hidden.dtype)) * -10000.0
        states = self.bert.encoder(hidden, attention_mask=mask_bias).last_hidden_state.float()
        weights = mask[:, :, None].float()
        return (states * weights).sum(1) / weights.sum(1)


def _example() -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, padded([[1] * 5, [1] * 9]).values()))


def _export_onnx(dtype: torch.dtype, model: str, out: Path) -> None:
    axes = {name: {0: "batch", 1: "length"} for name in INPUTS}
    network = MeanState(model, "plain", dtype)
    torch.onnx.export(
        network, _example(), out, input_names=[*INPUTS], dynamic_axes=axes, opset_version=17, dynamo=False
    )


def _fuse_onnx(model: str, out: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    config = AutoConfig.from_pretrained(model_folder(model))
    plain = str(converted(model, "plain.onnx", "encbench"))
    # A session applies the general rewrites itself, so only the optimizer's own fusions are needed here.
    fused = optimize_model(plain, "bert", config.num_attention_heads, config.hidden_size, opt_level=0)
    counts = fused.get_fused_operator_statistics()
    if not counts["Attention"] == counts["BiasGelu"] == config.num_hidden_layers:
        raise RuntimeError(f"ONNX Runtime would be at a disadvantage: its optimizer fused only {counts}")
    fused.save_model_to_file(str(out))


def _quantize_onnx(model: str, out: Path) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(
        converted(model, "fused.onnx", "encbench"),
        out,
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        weight_type=QuantType.QInt8,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _to_openvino(attention: str, model: str, out: Path) -> None:
    import openvino

    shapes = [(name, [-1, -1]) for name in INPUTS]
    network = openvino.convert_model(MeanState(model, attention), example_input=_example(), input=shapes)
    openvino.save_model(network, out / "model.xml", compress_to_fp16=False)


def _quantize_openvino(source: str, model: str, out: Path) -> None:
    import nncf
    import openvino

    sentences = read_sentences(model, Path(os.environ[GLUE_VARIABLE]), "train")
    samples = [padded([text]) for text in sentences[:56] + of_length(sentences, 128, 8)]
    network = openvino.Core().read_model(converted(model, source, "encbench") / "model.xml")
    network = nncf.quantize(
        network, nncf.Dataset(samples), subset_size=len(samples), model_type=nncf.ModelType.TRANSFORMER
    )
    openvino.save_model(network, out / "model.xml", compress_to_fp16=False)


CONVERTERS: dict[str, Callable[[str, Path], None]] = {
    "plain.onnx": partial(_export_onnx, torch.float32),
    "bf16.onnx": partial(_export_onnx, torch.bfloat16),
    "fused.onnx": _fuse_onnx,
    "int8.onnx": _quantize_onnx,
    "openvino-sdpa": partial(_to_openvino, "sdpa"),
    "openvino-eager": partial(_to_openvino, "eager"),
    "openvino-sdpa-int8": partial(_quantize_openvino, "openvino-sdpa"),
    "openvino-eager-int8": partial(_quantize_openvino, "openvino-eager"),
}

if __name__ == "__main__":
    convert_all(CONVERTERS, *sys.argv[1:])
