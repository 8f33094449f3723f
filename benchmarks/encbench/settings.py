"""Each engine, in every setting that might be its best."""

from dataclasses import dataclass
from typing import Any

from genbench.settings import OUR_PYTHON, OURS, Setting

PRECISIONS = ("int8", "bf16", "fp32")
LENGTH = 128
SINGLE, MIXED = WORKLOADS = ("single", "mixed")
BATCH_TOKENS = (128, 256, 512)  # The sizes of padded batch that a peer tries.
GLUE_VARIABLE = "ENCBENCH_GLUE"  # Tells NNCF's process where its calibration sentences are.
REFERENCE = Setting("transformers", "fp32", {}, package="encbench")


@dataclass(frozen=True)
class Contender:
    setting: Setting
    precision: str
    workloads: tuple[str, ...]


def _peer(engine: str, precision: str, variant: str, workloads: tuple[str, ...], /, **options: Any) -> Contender:
    setting = Setting(engine, f"{precision} {variant}".strip(), options, package="encbench")
    return Contender(setting, precision, workloads)


def _onnxruntime(precision: str) -> list[Contender]:
    file = {"int8": "int8.onnx", "bf16": "bf16.onnx", "fp32": "fused.onnx"}[precision]
    return [
        _peer("onnxruntime", precision, "", WORKLOADS, file=file),
        _peer("onnxruntime", precision, "streams", (MIXED,), file=file, streams=True),
    ]


def _openvino(precision: str, attention: str) -> list[Contender]:
    file = f"openvino-{attention}{'-int8' * (precision == 'int8')}"
    model = {"file": file, "precision": "bf16" if precision == "bf16" else "f32"}
    return [
        _peer("openvino", precision, f"{attention} static", (SINGLE,), **model, streams=False, length=LENGTH),
        _peer("openvino", precision, f"{attention} latency", WORKLOADS, **model, streams=False),
        _peer("openvino", precision, f"{attention} throughput", (MIXED,), **model, streams=True),
    ]


def contenders(precision: str) -> list[Contender]:
    weights = {"quantize": precision} if precision == "int8" else {"dtype": precision}
    ours = Contender(Setting(OURS, precision, weights, python=OUR_PYTHON, package="encbench"), precision, WORKLOADS)
    # NNCF quantizes the two forms of attention at different places.
    forms = ("sdpa", "eager") if precision == "int8" else ("sdpa",)
    return [ours, *_onnxruntime(precision), *(each for form in forms for each in _openvino(precision, form))]
