"""The kinds of quantized weights: ours, and those that other tools store. It does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Quantization = Literal["int8", "int4"]
INT4_GROUP = 64  # Inputs that share a scale. In int8, a whole row does.
# A quantized matrix has these two states: an integer for each weight, and fp32 scales [outputs, groups].
VALUES, SCALES = "values", "scales"


def groups_of(inputs: range, kind: Quantization) -> range:
    """The columns of the scales that belong to these columns of a matrix."""
    return range(inputs.start // INT4_GROUP, -(-inputs.stop // INT4_GROUP)) if kind == "int4" else range(1)


def stored_shapes(shape: tuple[int, ...], kind: Quantization) -> dict[str, tuple[int, ...]]:
    return {VALUES: shape, SCALES: (shape[0], len(groups_of(range(shape[1]), kind)))}


@dataclass(frozen=True)
class Scheme:
    """How another tool stored a matrix: each weight is (value - zero point) x scale."""

    type: Literal["int8", "int4", "FP8"]
    block: tuple[int | None, int | None]  # The outputs and the inputs that share a scale; None for all of them.
    symmetric: bool = True  # There are no zero points.
    reordered: bool = False  # Each input names its group, as GPTQ's activation order does.

    @property
    def exact_in(self) -> Quantization | None:
        """Our kind that holds the same values and scales."""
        if self.type == "FP8" or not self.symmetric or self.reordered:
            return None
        inputs = self.block[1]
        return self.type if inputs is None or (self.type == "int4" and inputs % INT4_GROUP == 0) else None


@dataclass(frozen=True)
class StoredQuantization:
    """What a folder's quantized weights are."""

    name: str
    exact_in: Quantization | None  # Set only if that holds every matrix of the layers.
    activations: bool = False  # Its makers meant activations or the KV cache to be quantized too.

    def describe(self, quantize: Quantization | None, kept: bool) -> str:
        """What becomes of them."""
        fate = "kept exactly" if kept else f"rounded again to {quantize}" if quantize else "dequantized"
        return f"stored {self.name} weights {fate}" + ", without their activation quantization" * self.activations
