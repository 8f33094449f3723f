"""The one model definition: an embedding, blocks and a head over flat [tokens, hidden]."""

from __future__ import annotations

import torch
from torch import nn

from mtnlg.attention import AttentionSpec, Batch, rotary_frequencies, rotate
from mtnlg.layout import Stage, heads_of, stage_of
from mtnlg.parallel import ColumnLinear, Lookup, Parts, RowLinear
from mtnlg.sharding import HEAD_OUTPUT
from mtnlg.weights import Weights


class Norm(nn.Module):
    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__()
        self.name, self.eps, self.centred = name, parts.config.norm_eps, parts.config.norm == "layernorm"
        self.kernels, self.weight = parts.kernels, parts.parameter(f"{name}.weight")
        self.bias = parts.optional_parameter(f"{name}.bias")

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.kernels.norm(hidden, self.weight, self.bias, self.eps, self.centred)


class Activation(nn.Module):
    """The MLP's non-linearity. When gated, the first half of the input gates the second."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.kind, self.gated, self.kernels = parts.config.activation, parts.config.gated, parts.kernels

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.kernels.activation(inputs, self.kind, self.gated)


class Attention(nn.Module):
    """From this rank's fused Q, K and V to its heads' outputs."""

    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        self.config = config = parts.config
        heads = heads_of(config, parts.group.size, parts.group.rank)
        scale, window = config.attention_scale(layer), config.attention_window(layer)
        self.spec = AttentionSpec(
            layer, len(heads.query), len(heads.kv), config.head_size, scale, window, heads.query.start
        )

    def forward(self, qkv: torch.Tensor, batch: Batch) -> torch.Tensor:
        spec = self.spec
        query, key, value = qkv.unflatten(1, (-1, spec.head_size)).split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        if self.config.positions == "rotary":
            angles = batch.positions[:, None] * rotary_frequencies(self.config, qkv.device)
            query, key = rotate(query, angles), rotate(key, angles)
        return batch.attend(spec, query, key, value).flatten(1)


class Embedding(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.dropout = parts.kernels.dropout
        self.tokens = Lookup(parts, "embedding.tokens")
        self.positions = Lookup(parts, "embedding.positions") if parts.config.positions == "learned" else None

    def forward(self, ids: torch.Tensor, batch: Batch) -> torch.Tensor:
        hidden: torch.Tensor = self.tokens(ids)
        if self.positions is not None:
            hidden = hidden + self.positions(batch.positions)
        return self.dropout(hidden, batch, "embedding")


class Block(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        name, self.dropout = f"blocks.{layer}", parts.kernels.dropout
        self.attention_norm = Norm(parts, f"{name}.attention_norm")
        self.qkv = ColumnLinear(parts, f"{name}.qkv")
        self.attention = Attention(parts, layer)
        self.attention_output = RowLinear(parts, f"{name}.attention_output")
        self.mlp_norm = Norm(parts, f"{name}.mlp_norm")
        self.mlp_up = ColumnLinear(parts, f"{name}.mlp_up")
        self.activation = Activation(parts)
        self.mlp_down = RowLinear(parts, f"{name}.mlp_down")

    def forward(self, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
        mixed = self.attention_output(self.attention(self.qkv(self.attention_norm(hidden)), batch))
        hidden = hidden + self.dropout(mixed, batch, self.attention_output.name)
        expanded = self.mlp_down(self.activation(self.mlp_up(self.mlp_norm(hidden))))
        return hidden + self.dropout(expanded, batch, self.mlp_down.name)


class Head(nn.Module):
    """Logits for this rank's share of the vocabulary, `ids`."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.norm = Norm(parts, "head.norm")
        self.output = ColumnLinear(parts, "head.output")
        self.ids = parts.shard(HEAD_OUTPUT).pieces[0].region[0]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.output(self.norm(hidden))
        return logits


class Model(nn.Module):
    """One tensor rank's share of one stage, by default of all layers. Parameters have the sharding table's names."""

    def __init__(self, parts: Parts, stage: Stage | None = None) -> None:
        super().__init__()
        self.parts, self.stage = parts, stage or stage_of(parts.config)
        if self.stage.first:
            self.embedding = Embedding(parts)
        self.blocks = nn.ModuleDict({str(layer): Block(parts, layer) for layer in self.stage.blocks})
        if self.stage.last:
            self.head = Head(parts)
        if self.stage.first and self.stage.last and parts.config.tied_head:
            self.head.output.weight = self.embedding.tokens.weight

    def forward(self, inputs: torch.Tensor, batch: Batch, rows: torch.Tensor | None = None) -> torch.Tensor:
        """From ids on the first stage, else from hidden states.

        The last stage gives this rank's logits for the tokens at `rows`, by default for all; the others give all the
        hidden states.
        """
        hidden: torch.Tensor = self.embedding(inputs, batch) if self.stage.first else inputs
        for block in self.blocks.values():
            hidden = block(hidden, batch)
        return self.head(hidden if rows is None else hidden[rows]) if self.stage.last else hidden

    def load(self, weights: Weights) -> Model:
        for name, parameter in self.named_parameters():
            weights.read_shard(name, self.parts.group.size, self.parts.group.rank, parameter)
        return self
