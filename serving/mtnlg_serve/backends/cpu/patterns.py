"""The arrangements of operations that the fused C kernels compute. Any other is refused, by name."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

from torch import fx

from mtnlg.model.support import CPU
from mtnlg.model.trace import op_of, refuse, source_of

_RESIDUAL = ("hidden", "embedding", "add", "select_rows")  # What may give the residual stream.
# For each operation, the operations that its inputs may come from.
_PATTERNS: dict[str | None, set[tuple[str, ...]]] = {
    "positions": {("batch",)},
    "segments": {("batch",)},
    "embedding": {("ids",), ("positions",), ("segments",)},
    "norm": set(product(_RESIDUAL)),
    "column_linear": {("norm",)},
    "activation": {("column_linear",)},
    "split_qkv": {("column_linear",)},
    **{item: {("split_qkv",)} for item in ("query", "key", "value")},
    "rope": {("query", "key", "positions")},
    **{item: {("rope",)} for item in ("rope_query", "rope_key")},
    "attention": {("query", "key", "value", "batch"), ("rope_query", "rope_key", "value", "batch")},
    "row_linear": {("attention",), ("activation",)},
    "add": set(product([*_RESIDUAL, "norm"], ["embedding", "row_linear"])),
    "select_rows": set(product(_RESIDUAL, ["rows"])),
    "lm_head": {("norm",)},
    "output": set(product([*_RESIDUAL, "norm", "lm_head"])),
}
_FUSED_AWAY = ("column_linear", "activation", "row_linear")  # No buffer keeps their results for a second reader.


def require_known_patterns(nodes: Iterable[fx.Node]) -> None:
    for node in (node for node in nodes if node.op != "placeholder"):
        inputs = tuple(map(op_of, node.all_input_nodes))
        if inputs not in _PATTERNS.get(op_of(node), ()) or not _has_its_buffers(node):
            raise refuse(node, CPU)


def _has_its_buffers(node: fx.Node) -> bool:
    """Residual adds, and norms whose result is kept, overwrite their input. So nothing may read that input later."""
    later = [op_of(reader) for reader in source_of(node).users if reader > node]
    if op_of(node) == "add":
        return set(later) <= {"norm"}  # The lowering runs those early.
    if op_of(node) == "norm" and [op_of(user) for user in node.users] not in (["column_linear"], ["lm_head"]):
        return len(source_of(node).users) == 1
    return op_of(node) not in _FUSED_AWAY or len(node.users) == 1
