"""Joins each quantized matrix's values, scales and zero points into one tensor, under the matrix's usual key."""

from __future__ import annotations

import re

from mtnlg.errors import MtnlgError
from mtnlg.huggingface.quantization import FIELD, Schemes
from mtnlg.weights.quantized_tensor import QuantizedParts, QuantizedTensor
from mtnlg.weights.safetensors_io import DTYPES, StoredTensor
from mtnlg.weights.schemes import Scheme

_SCALE = re.compile(r"(.*weight)_scale(_inv)?")
_FOR_ACTIVATIONS = re.compile(r".*(\.(input|output|[qkv]|kv|prob)|[._]activation)_(scale|zero_point)")
_PARTS = ("", "_packed", "_shape", "_zero_point", "_g_idx")


def join_quantized(stored: dict[str, StoredTensor], schemes: Schemes | None) -> dict[str, StoredTensor]:
    if schemes is None:
        return stored
    joined = {key: tensor for key, tensor in stored.items() if not _FOR_ACTIVATIONS.fullmatch(key)}
    for match in filter(None, map(_SCALE.fullmatch, list(joined))):
        key, scales = match[1], joined.pop(match[0])
        parts = {part: joined.pop(key + part).raw() for part in _PARTS if key + part in joined}
        joined[key] = _join(scales.raw(), parts, schemes.weights)
    return joined


def _join(scales: StoredTensor, parts: dict[str, StoredTensor], schemes: tuple[Scheme, ...]) -> QuantizedTensor:
    shape = parts[""].shape if "" in parts else ()
    if (sizes := parts.get("_shape")) and "_packed" in parts and sizes.shape in ((2,), (3,)):
        shape = tuple(map(int, sizes.read().tolist()))
    if len(shape) in (2, 3) and min(shape) > 0:
        for scheme in schemes:
            if fitted := _fit(scheme, (shape[0] if len(shape) == 3 else 1, shape[-2], shape[-1]), scales, parts):
                return QuantizedTensor.of(scales.key.rpartition("_scale")[0], shape, fitted)
    found = ", ".join(f"{x.key.rpartition('.')[2]} {x.dtype_name}{list(x.shape)}" for x in (*parts.values(), scales))
    raise MtnlgError(
        f"{scales.path}: {scales.key.rpartition('.')[0]} has {found}, which fit no scheme of config.json's {FIELD}. "
        "Check that the config and the weights belong together."
    )


def _fit(
    scheme: Scheme, shape: tuple[int, int, int], scales: StoredTensor, parts: dict[str, StoredTensor]
) -> QuantizedParts | None:
    experts, outputs, inputs = shape
    rows, columns = (-(-size // (block or size)) for size, block in zip(shape[1:], scheme.block, strict=True))
    plain, per_word = "F8_E4M3" if scheme.type == "FP8" else "I8", 8 if scheme.type == "int4" else 4

    def shaped(tensor: StoredTensor | None, sizes: dict[str, tuple[int, int]]) -> StoredTensor | None:
        """`sizes` has the shape of one expert's, for each type that it may have. Axes of size 1 may be left out."""
        if tensor is None or tensor.dtype_name not in sizes:
            return None
        return tensor.with_unit_axes((experts, *sizes[tensor.dtype_name]))

    packed = {} if scheme.type == "FP8" else {"I32": (outputs, -(-inputs // per_word))}
    values = shaped(parts.get("_packed"), packed) or shaped(parts.get(""), {plain: (outputs, inputs)})
    blocks = shaped(scales, dict.fromkeys([*DTYPES, "F8_E8M0"], (rows, columns)))
    zero_points = shaped(parts.get("_zero_point"), {plain: (rows, columns), "I32": (-(-rows // per_word), columns)})
    group_index = shaped(parts.get("_g_idx"), dict.fromkeys(["I32", "I64"], (1, inputs)))
    if not (values and blocks and (scheme.symmetric or zero_points)):
        return None
    if not group_index and (scheme.reordered or "_g_idx" in parts):
        return None
    if group_index and group_index.read().min() == -1:  # It was never set, so the inputs are in order.
        group_index = None
    return QuantizedParts(scheme, shape, values, blocks, None if scheme.symmetric else zero_points, group_index)
