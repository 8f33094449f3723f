"""Records the model's forward pass as a graph of its layers."""

from __future__ import annotations

from functools import partial

from torch import fx, nn

from mtnlg.model.linear import Linear, VocabParallelEmbedding
from mtnlg.model.transformer import Activation, Attention, Model, Norm


def _record(model: Model) -> list[fx.Node]:
    """Leaves `model` unable to compute. fx's own tracer would patch nn.Module for every thread of the process."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def call(name: str, *inputs: fx.Proxy) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, inputs, {})

    for name, layer in model.named_modules():
        if isinstance(layer, Activation | Attention | Linear | VocabParallelEmbedding | Norm):
            layer.forward = partial(call, name)  # type: ignore[method-assign]
    graph.output(model(*(fx.Proxy(graph.placeholder(name), tracer) for name in ("ids", "batch", "rows"))).node)
    return list(graph.nodes)


class LayerGraph:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.nodes = _record(model)
        # Attention alone mixes rows. What follows its last use needs only the rows whose results are wanted.
        self.needs_all_rows: set[fx.Node] = set()
        for node in reversed(self.nodes):
            if isinstance(self.layer(node), Attention) or self.needs_all_rows.intersection(node.users):
                self.needs_all_rows.add(node)

    def layer(self, node: fx.Node | None) -> nn.Module | None:
        return self._model.get_submodule(str(node.target)) if node and node.op == "call_module" else None


def source_of(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
