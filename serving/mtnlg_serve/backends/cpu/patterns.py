"""The arrangements of operations that the fused C kernels compute. Any other is refused, by name."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

from torch import fx

from mtnlg.model.support import CPU
from mtnlg.model.trace import op_of, refuse, source_of

# What may give the residual stream, and what may be added to it.
_RESIDUAL = ("hidden", "embedding", "replicated_linear", "scale", "norm", "add", "select_rows")
_BRANCHES = ("embedding", "row_linear", "experts_down", "norm", "scale")
_HEADS = (("query", "key"), ("qk_norm", "qk_norm"))
# For each operation, the operations that its inputs may come from.
_PATTERNS: dict[str | None, set[tuple[str, ...]]] = {
    **{field: {("batch",)} for field in ("positions", "segments", "sequence_lengths")},
    "embedding": {("ids",), ("positions",), ("segments",)},
    "norm": set(product([*_RESIDUAL, "row_linear", "experts_down"])),
    "scale": set(product(["embedding", "replicated_linear", "row_linear", "experts_down", "norm"])),
    "replicated_linear": {("embedding",), ("norm",)},
    "column_linear": set(product(_RESIDUAL)),
    "activation": {("column_linear",), ("experts_up",)},
    "split_qkv": {("column_linear",)},
    **{item: {("split_qkv",)} for item in ("query", "key", "value")},
    "qk_norm": {("query",), ("key",)},
    "rope": {(*heads, "positions", *more) for heads in _HEADS for more in ((), ("sequence_lengths",))},
    **{item: {("rope",)} for item in ("rope_query", "rope_key")},
    "attention": {(*heads, "value", "batch") for heads in (*_HEADS, ("rope_query", "rope_key"))},
    "biased_attention": {("query", "key", "value", "batch")},
    "row_linear": {("attention",), ("biased_attention",), ("activation",)},
    "route": set(product(_RESIDUAL, ["batch"])),
    "experts_up": set(product(_RESIDUAL, ["route"])),
    "experts_down": {("activation", "route")},
    "add": set(product(_RESIDUAL, _BRANCHES)),
    "select_rows": set(product(_RESIDUAL, ["rows"])),
    "lm_head": {("norm",), ("scale",), ("replicated_linear",)},
    "output": set(product([*_RESIDUAL, "lm_head"])),
}
# No buffer keeps their results for a second reader.
_FUSED_AWAY = ("column_linear", "activation", "row_linear", "query", "key", "experts_up", "experts_down")
# The readers of a norm that is computed as their input is encoded.
_ENCODING = (["column_linear"], ["replicated_linear"], ["lm_head"], ["route", "experts_up"])


def require_known_patterns(nodes: Iterable[fx.Node]) -> None:
    for node in (node for node in nodes if node.op != "placeholder"):
        inputs = tuple(map(op_of, node.all_input_nodes))
        if inputs not in _PATTERNS.get(op_of(node), ()) or not _has_its_buffers(node):
            raise refuse(node, CPU)


def _has_its_buffers(node: fx.Node) -> bool:
    """Residual adds, scales, and norms whose result is kept, overwrite their input. So nothing may read it later."""
    later = [op_of(reader) for reader in source_of(node).users if reader > node]
    if op_of(node) == "add":
        return set(later) <= {"norm"}  # The lowering runs those early.
    if op_of(node) == "scale" or (op_of(node) == "norm" and [op_of(user) for user in node.users] not in _ENCODING):
        return len(source_of(node).users) == 1
    if op_of(node) == "experts_up":
        return source_of(node) is source_of(node.all_input_nodes[1])  # The router reads the same rows.
    return op_of(node) not in _FUSED_AWAY or len(node.users) == 1
