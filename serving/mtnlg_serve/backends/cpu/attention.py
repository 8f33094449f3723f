"""What attention's kernels need besides the fused Q, K and V: QK norms, RoPE's tables and position biases."""

from __future__ import annotations

import math

import torch

from mtnlg.model.attention import AttentionSpec
from mtnlg.model.relative_bias import read_bias
from mtnlg.model.rope import RopeSpec, rope_frequencies
from mtnlg.model.transformer import QKNorm
from mtnlg.weights.base import Weights
from mtnlg_serve.backends.cpu import structs
from mtnlg_serve.backends.cpu.packing import Packer
from mtnlg_serve.backends.cpu.structs import Rows
from mtnlg_serve.backends.cpu.workspace import Workspace


def add_qk_norm(space: Workspace, packer: Packer, layer: QKNorm, heads: Rows) -> None:
    size = len(layer.weight)
    weight = packer.vector(f"{layer.name}.weight", size)[:size] + layer.spec.zero_centered_gamma
    norm = structs.QkNorm(
        heads=heads,
        weight=space.memory.padded_copy(weight.repeat(heads.width // size)).data_ptr(),
        size=size,
        features=layer.span.features if layer.span else size,
        epsilon=layer.spec.eps,
    )
    if layer.span and space.group.size > 1:
        norm.counted, norm.total = layer.span.counted, space.buffer("squares", 1)
        space.calls.append(("qk_squares", norm))
        norm.partial = space.all_reduce(norm.total, accumulate=False, selected=False)
    space.calls.append(("qk_norm", norm))


def rope_table(space: Workspace, spec: RopeSpec) -> Rows:
    """The step's cosines and sines, computed for the first layer that has `spec`."""

    def add() -> Rows:
        short, long = (space.memory.padded_copy(rope_frequencies(spec, long=x)).data_ptr() for x in (False, True))
        table = structs.RopeTable(short, long, spec.long_above or 0, spec.magnitude, space.buffer(spec, spec.size))
        space.calls.append(("compute_rope_table", table))
        cos_sin: Rows = table.cos_sin
        return cos_sin

    return space.once(spec, add)


def alibi_slopes(space: Workspace, spec: AttentionSpec) -> int | None:
    """In powers of 2, as the kernels' scores are."""
    if not spec.alibi_slopes:
        return None
    return space.once(
        "slopes", lambda: space.memory.padded_copy(torch.tensor(spec.alibi_slopes) / math.log(2))
    ).data_ptr()


def relative_bias(space: Workspace, weights: Weights) -> Rows:
    """With no values, unless the model has one."""
    if (bias := read_bias(weights, space.group.size, space.group.rank)) is None:
        return Rows()
    rows, values = space.memory.rows(*bias.shape)
    values.copy_(bias)
    return rows
