"""config.json's quantization_config: FP8, and compressed-tensors' int8, int4 and FP8. It does not import torch."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from pydantic import BaseModel, PositiveInt, ValidationError

from mtnlg.errors import MtnlgError
from mtnlg.utils.validation import describe
from mtnlg.weights.schemes import Scheme, StoredQuantization

FIELD = "quantization_config"
_FIX = (
    "Use the model's unquantized weights, which --quantize makes smaller as they are loaded, or a copy in FP8 or in "
    "compressed-tensors' int8 or int4."
)
_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")
_FROM_LAYER_NUMBER = re.compile(r"^.*?\.(?=\d+\.)")  # Prefixes differ between the ways to save a model.


class Schemes(NamedTuple):
    """Which matrix has which scheme is left to the stored tensors, so `targets` and `ignore` need no reading."""

    weights: tuple[Scheme, ...]
    activations: bool


class _Fp8(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"


class _Weights(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None


class _Group(BaseModel):
    weights: _Weights | None = None
    input_activations: Any = None
    output_activations: Any = None
    format: str | None = None


class _CompressedTensors(BaseModel):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    kv_cache_scheme: Any = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None


def read_schemes(fields: dict[str, Any]) -> Schemes | None:
    """None for a model that is not quantized. Any other method is refused by name."""
    if not (given := fields.get(FIELD)):
        return None
    if not isinstance(given, dict):
        raise MtnlgError(f"{FIELD} must be a mapping. Copy or download the model again.")
    in_bits = given.get("load_in_4bit") or given.get("load_in_8bit")
    method = given.get("quant_method") or ("bitsandbytes" if in_bits else None)
    try:
        if method == "fp8":
            return _fp8(_Fp8.model_validate(given))
        if method == "compressed-tensors":
            return _compressed_tensors(_CompressedTensors.model_validate(given))
    except ValidationError as error:
        raise MtnlgError(f"{FIELD} cannot be read: {describe(error)}. {_FIX}") from error
    raise _refuse(f"quant_method {method!r}")


def _fp8(given: _Fp8) -> Schemes:
    if (given.fmt, given.expert_dtype) != ("e4m3", "fp8"):
        raise _refuse(f"fmt {given.fmt!r}" if given.fmt != "e4m3" else f"expert_dtype {given.expert_dtype!r}")
    return Schemes((Scheme("FP8", given.weight_block_size or (128, 128)), Scheme("FP8", (None, None))), True)


def _compressed_tensors(given: _CompressedTensors) -> Schemes:
    if given.transform_config:
        raise _refuse("transform_config, which rotates the weights,")
    if (given.sparsity_config or {}).get("format", "dense") != "dense":  # Zeros that are stored need nothing.
        raise _refuse("sparsity_config")
    if given.moe_sparsity_config:
        raise _refuse("moe_sparsity_config")
    groups = given.config_groups.values()
    for name in (group.format or given.format for group in groups if group.weights):
        if name in ("dense", "fakequant"):
            raise MtnlgError(
                f"{FIELD} has the format {name!r}: it is not compressed. Save it with save_compressed=True."
            )
        if name not in _FORMATS:
            raise _refuse(f"format {name!r}")
    # The widest first, since unpacked int4 and int8 look alike.
    schemes = sorted((_scheme(group.weights) for group in groups if group.weights), key=lambda x: x.type, reverse=True)
    activations = given.kv_cache_scheme or any(x.input_activations or x.output_activations for x in groups)
    return Schemes(tuple(schemes), bool(activations))


def _scheme(given: _Weights) -> Scheme:
    kind: Any = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): "FP8"}.get((given.type.lower(), given.num_bits))
    if kind is None:
        raise _refuse(f"type {given.type}{given.num_bits}")
    size = given.group_size or 0
    strategy = given.strategy or ("group" if size > 0 else "channel" if size else "tensor")
    blocks: dict[str, tuple[int | None, int | None] | None] = {
        "tensor": (None, None),
        "channel": (1, None),
        "group": (1, size) if size > 0 else None,
        "block": given.block_structure,
    }
    if (block := blocks.get(strategy.lower())) is None:
        raise _refuse(f"strategy {strategy!r}" + " without its size" * (strategy in blocks))
    return Scheme(kind, block, given.symmetric, given.actorder in (True, "group", "dynamic"))


def _refuse(what: str) -> MtnlgError:
    return MtnlgError(f"{FIELD}'s {what} is not supported. {_FIX}")


def summarize(schemes: Schemes, keys: Collection[str], matrices: Iterable[str]) -> StoredQuantization | None:
    """`keys` are those of the stored tensors, and `matrices` those that the layers' matrices would have."""
    if not schemes.weights:
        return None
    stored, kinds = {_FROM_LAYER_NUMBER.sub("", key) for key in keys}, {scheme.exact_in for scheme in schemes.weights}
    none_ignored = all(f"{_FROM_LAYER_NUMBER.sub('', key)}_scale" in stored for key in matrices)
    name = " and ".join(dict.fromkeys(scheme.type for scheme in schemes.weights))
    return StoredQuantization(name, kinds.pop() if len(kinds) == 1 and none_ignored else None, schemes.activations)
