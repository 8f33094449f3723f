"""Records a forward pass as a graph of operations, for those who compile it or fuse a part of it.

A module with no submodules is one operation. Everything else is recorded from inside, so a step that is added to
attention or to the head shows in the graph, and whoever does not know it must `refuse` it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx, nn

from mtnlg.errors import MtnlgError
from mtnlg.model import linear, transformer

# By exact type: a subclass may compute something else.
_MODULE_OPS: dict[type, str] = {
    linear.VocabParallelEmbedding: "embedding",
    linear.ColumnParallelLinear: "column_linear",
    linear.RowParallelLinear: "row_linear",
    linear.ReplicatedLinear: "replicated_linear",
    linear.LMHead: "lm_head",
    transformer.Norm: "norm",
    transformer.Activation: "activation",
    transformer.SplitQKV: "split_qkv",
    transformer.Rope: "rope",
    transformer.CoreAttention: "attention",
}
_TUPLE_ITEMS: dict[str | None, tuple[str, ...]] = {
    "split_qkv": ("query", "key", "value"),
    "rope": ("rope_query", "rope_key"),
}


class _Tracer(fx.proxy.GraphAppendingTracer):
    """fx's own tracer would patch nn.Module for every thread of the process."""

    where = ""  # The module whose forward is running.

    def create_node(self, *arguments: Any, **options: Any) -> fx.Node:
        node = super().create_node(*arguments, **options)
        node.meta["where"] = self.where or "the model"
        return node

    def call(self, name: str, module: nn.Module, /, *inputs: Any, **options: Any) -> Any:
        outer, self.where = self.where, name
        if next(module.children(), None) is None:
            result = self.create_proxy("call_module", name, inputs, options)
            result.node.meta["module"] = module
        else:
            result = type(module).forward(module, *inputs, **options)
        self.where = outer
        return result


def record(model: nn.Module, forward: Callable[..., Any], *inputs: str) -> list[fx.Node]:
    """The nodes of `forward`, a pass through some of `model`'s modules, with a placeholder for each of `inputs`."""
    tracer = _Tracer(graph := fx.Graph())
    try:
        for name, module in model.named_modules():
            module.forward = partial(tracer.call, name, module)
        graph.output(forward(*(fx.Proxy(graph.placeholder(name), tracer) for name in inputs)).node)
    except (fx.proxy.TraceError, NotImplementedError) as error:
        raise MtnlgError(f"{tracer.where} cannot be recorded ({error}). Make that step a module.") from error
    finally:
        for module in model.modules():
            del module.forward
    return list(graph.nodes)


def op_of(node: Any) -> str | None:
    """The operation's name in the closed set that back ends know, or None."""
    if not isinstance(node, fx.Node) or node.kwargs:
        return None
    if node.op in ("placeholder", "output"):
        return str(node.target)
    if node.op == "call_module":
        return _MODULE_OPS.get(type(module_of(node)))
    if node.target is operator.add and len(node.all_input_nodes) == 2:
        return "add"
    if node.target is getattr and op_of(node.args[0]) == "batch" and node.args[1] in ("positions", "segments"):
        return str(node.args[1])
    if node.target is operator.getitem:
        source, item = node.args
        if isinstance(item, int) and (names := _TUPLE_ITEMS.get(op_of(source))):
            return names[item]
        return "select_rows" if op_of(item) == "rows" else None
    return None


def module_of(node: fx.Node) -> Any:
    return node.meta.get("module")


def source_of(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def refuse(node: fx.Node, who: str, fix: str = "Serve the model with --backend torch.") -> MtnlgError:
    name = type(module_of(node)).__name__ if module_of(node) else getattr(node.target, "__name__", node.target)
    return MtnlgError(f"{who} does not support the operation {name} in {node.meta['where']}. {fix}")


class ModelGraph:
    """A whole stage's forward pass. `who` compiles it, and is named in refusals."""

    def __init__(self, model: transformer.Model, who: str) -> None:
        self.nodes = record(model, model, "ids" if model.stage.first else "hidden", "batch", "rows")
        if unknown := next((node for node in self.nodes if op_of(node) is None), None):
            raise refuse(unknown, who)
        # Attention alone mixes tokens. What follows its last use needs only the rows that the step selects.
        self.needs_all_rows: set[fx.Node] = set()
        for node in reversed(self.nodes):
            if op_of(node) == "attention" or self.needs_all_rows.intersection(node.users):
                self.needs_all_rows.add(node)
