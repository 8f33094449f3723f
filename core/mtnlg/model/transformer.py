"""The one model definition: an embedding, transformer layers and a head over flat [tokens, hidden]."""

from __future__ import annotations

from typing import cast

import torch
from torch import nn

from mtnlg.model.attention import AttentionSpec, Batch, LongRopeBatch, SegmentedBatch
from mtnlg.model.linear import (
    ColumnParallelLinear,
    ExpertsDown,
    ExpertsUp,
    LMHead,
    ModelContext,
    ReplicatedKV,
    ReplicatedLinear,
    Router,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from mtnlg.model.ops import HeadSpan, NormSpec
from mtnlg.model.rope import RopeSpec
from mtnlg.parallel.layout import Stage, heads_of, stage_of
from mtnlg.parallel.sharding import HEAD_OUTPUT, sharding_table
from mtnlg.weights.base import Weights


class Norm(nn.Module):
    def __init__(self, model_ctx: ModelContext, name: str) -> None:
        super().__init__()
        config = model_ctx.config
        self.name, self.spec = name, NormSpec(config.norm_eps, config.norm == "layernorm", config.zero_centered_gamma)
        self.ops, self.weight = model_ctx.ops, model_ctx.parameter(f"{name}.weight")
        self.bias = model_ctx.optional_parameter(f"{name}.bias")

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.ops.norm(hidden, self.weight, self.bias, self.spec)


def _optional_norm(model_ctx: ModelContext, name: str) -> Norm | None:
    return Norm(model_ctx, name) if f"{name}.weight" in sharding_table(model_ctx.config) else None


class QKNorm(nn.Module):
    """An RMSNorm of the queries or the keys, before RoPE. `counted` is false where its heads are replicas."""

    def __init__(self, model_ctx: ModelContext, name: str, counted: bool) -> None:
        super().__init__()
        config, self.ops, self.group = model_ctx.config, model_ctx.ops, model_ctx.group
        self.name, self.spec = name, NormSpec(config.norm_eps, False, config.zero_centered_gamma)
        self.weight = model_ctx.parameter(f"{name}.weight")
        features = sharding_table(config)[f"{name}.weight"].shape[0]
        self.span = HeadSpan(features, counted) if config.qk_norm == "all" else None
        self._replicated_kv = ReplicatedKV(model_ctx, f"{name}.weight")

    def forward(self, heads: torch.Tensor) -> torch.Tensor:
        return self.ops.qk_norm(heads, self._replicated_kv(self.weight), self.spec, self.span, self.group)


class Scale(nn.Module):
    def __init__(self, model_ctx: ModelContext, factor: float) -> None:
        super().__init__()
        self.factor, self.ops = factor, model_ctx.ops

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.ops.scale(hidden, self.factor)


def _optional_scale(model_ctx: ModelContext, factor: float) -> Scale | None:
    return None if factor == 1 else Scale(model_ctx, factor)


def _through(hidden: torch.Tensor, *steps: nn.Module | None) -> torch.Tensor:
    """Applies those of `steps` that the model has."""
    for step in steps:
        hidden = hidden if step is None else step(hidden)
    return hidden


class Activation(nn.Module):
    """The MLP's non-linearity. When gated, the first half of the input gates the second."""

    def __init__(self, model_ctx: ModelContext, gated: bool) -> None:
        super().__init__()
        self.kind, self.gated, self.ops = model_ctx.config.activation, gated, model_ctx.ops

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.ops.activation(inputs, self.kind, self.gated)


class SplitQKV(nn.Module):
    """From the fused projection to a query, a key and a value, each [tokens, heads, head_size]."""

    def __init__(self, model_ctx: ModelContext, spec: AttentionSpec) -> None:
        super().__init__()
        self.heads, self.head_size, self.ops = [spec.heads, spec.kv_heads, spec.kv_heads], spec.head_size, model_ctx.ops

    def forward(self, qkv: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.ops.split_qkv(qkv, self.heads, self.head_size)


class Rope(nn.Module):
    def __init__(self, model_ctx: ModelContext, spec: RopeSpec) -> None:
        super().__init__()
        self.spec, self.ops = spec, model_ctx.ops

    def forward(self, query: torch.Tensor, key: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, ...]:
        lengths = None if self.spec.long_above is None else cast(LongRopeBatch, batch).sequence_lengths
        return self.ops.rope(query, key, batch.positions, lengths, self.spec)


class CoreAttention(nn.Module):
    """Softmax attention. The batch computes it, since only the batch knows the masks and the KV cache."""

    def __init__(self, model_ctx: ModelContext, spec: AttentionSpec) -> None:
        super().__init__()
        self.spec, self.ops = spec, model_ctx.ops

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self.ops.attention(query, key, value, batch, self.spec)


class BiasedAttention(CoreAttention):
    def __init__(self, model_ctx: ModelContext, spec: AttentionSpec) -> None:
        super().__init__(model_ctx, spec)
        self.weight = model_ctx.parameter(f"blocks.{spec.layer}.attention.core.weight")
        self.context = model_ctx.config.context

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self.ops.biased_attention(query, key, value, batch, self.spec, self.weight, self.context)


class Attention(nn.Module):
    """From this rank's fused Q, K and V to its heads' outputs."""

    def __init__(self, model_ctx: ModelContext, layer: int) -> None:
        super().__init__()
        config, group, name = model_ctx.config, model_ctx.group, f"blocks.{layer}.attention"
        spec, rope = AttentionSpec.of(config, layer, group.size, group.rank), RopeSpec.of(config, layer)
        self.split = SplitQKV(model_ctx, spec)
        self.core = (BiasedAttention if config.relative_bias else CoreAttention)(model_ctx, spec)
        owns_kv = heads_of(config, group.size, group.rank).owns_kv
        self.query_norm = QKNorm(model_ctx, f"{name}.query_norm", counted=True) if config.qk_norm else None
        self.key_norm = QKNorm(model_ctx, f"{name}.key_norm", counted=owns_kv) if config.qk_norm else None
        self.rope = Rope(model_ctx, rope) if rope else None

    def forward(self, qkv: torch.Tensor, batch: Batch) -> torch.Tensor:
        query, key, value = self.split(qkv)
        query, key = _through(query, self.query_norm), _through(key, self.key_norm)
        if self.rope is not None:
            query, key = self.rope(query, key, batch)
        return self.core(query, key, value, batch)


class Experts(nn.Module):
    """A mixture of experts, in the MLP's place."""

    def __init__(self, model_ctx: ModelContext, layer: int) -> None:
        super().__init__()
        name, self.ops = f"blocks.{layer}.experts", model_ctx.ops
        self.router = Router(model_ctx, f"{name}.router", layer)
        self.up = ExpertsUp(model_ctx, f"{name}.up")
        self.activation = Activation(model_ctx, model_ctx.config.gated)
        self.down = ExpertsDown(model_ctx, f"{name}.down")

    def forward(self, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
        hidden = self.ops.enter_experts(hidden)
        routing = self.router(hidden, batch)
        return self.down(self.activation(self.up(hidden, routing)), routing)


class Embedding(nn.Module):
    def __init__(self, model_ctx: ModelContext) -> None:
        super().__init__()
        config, self.dropout = model_ctx.config, model_ctx.ops.dropout
        self.normed_later = config.post_norm and config.is_encoder  # The first layer then has its dropout too.
        self.tokens = VocabParallelEmbedding(model_ctx, "embedding.tokens")
        self.projection = ReplicatedLinear(model_ctx, "embedding.projection") if config.embedding_size else None
        self.scale = _optional_scale(model_ctx, config.embedding_multiplier)
        learned = config.positions == "learned"
        self.positions = VocabParallelEmbedding(model_ctx, "embedding.positions") if learned else None
        self.segments = VocabParallelEmbedding(model_ctx, "embedding.segments") if config.segments else None
        self.norm = _optional_norm(model_ctx, "embedding.norm")

    def forward(self, ids: torch.Tensor, batch: Batch) -> torch.Tensor:
        hidden = _through(self.tokens(ids), self.projection, self.scale)
        if self.positions is not None:
            hidden = hidden + self.positions(batch.positions)
        if self.segments is not None:
            hidden = hidden + self.segments(cast(SegmentedBatch, batch).segments)
        return hidden if self.normed_later else self.dropout(_through(hidden, self.norm), batch, "embedding")


class TransformerLayer(nn.Module):
    """A post-norm model has the same layers in the same order. Only its residuals differ: they start after the norms.

    So BERT's embedding norm opens the first layer, and each layer's last norm opens the next one, or the head.
    """

    def __init__(self, model_ctx: ModelContext, layer: int) -> None:
        super().__init__()
        config, self.dropout = model_ctx.config, model_ctx.ops.dropout
        name = self.name = f"blocks.{layer}"
        self.add_residual = model_ctx.ops.add_residual
        self.post_norm, self.parallel = config.post_norm, config.parallel_residual
        self.ends_embedding = config.post_norm and config.is_encoder and layer == 0
        self.attention_norm = _optional_norm(model_ctx, f"{name}.attention_norm")
        self.qkv = ColumnParallelLinear(model_ctx, f"{name}.qkv")
        self.attention = Attention(model_ctx, layer)
        self.attention_output = RowParallelLinear(model_ctx, f"{name}.attention_output")
        self.attention_output_norm = _optional_norm(model_ctx, f"{name}.attention_output_norm")
        self.mlp_norm = _optional_norm(model_ctx, f"{name}.mlp_norm")
        self.experts = Experts(model_ctx, layer) if config.has_experts(layer) else None
        if self.experts is None:
            self.mlp_up = ColumnParallelLinear(model_ctx, f"{name}.mlp_up")
            self.activation = Activation(model_ctx, config.gated)
            self.mlp_down = RowParallelLinear(model_ctx, f"{name}.mlp_down")
        self.mlp_output_norm = _optional_norm(model_ctx, f"{name}.mlp_output_norm")
        self.scale = _optional_scale(model_ctx, config.residual_multiplier)

    def forward(self, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
        normed = _through(hidden, self.attention_norm)
        if self.ends_embedding:
            normed = self.dropout(normed, batch, "embedding")
        attn_out = self.attention_output(self.attention(self.qkv(normed), batch))
        attn_out = _through(attn_out, self.attention_output_norm, self.scale)
        attended = self._add(normed if self.post_norm else hidden, attn_out, batch, self.attention_output.name)
        normed = _through(hidden if self.parallel else attended, self.mlp_norm)
        if self.experts is None:
            mlp_out = self.mlp_down(self.activation(self.mlp_up(normed)))
        else:
            mlp_out = self.experts(normed, batch)
        mlp_out = _through(mlp_out, self.mlp_output_norm, self.scale)
        return self._add(normed if self.post_norm else attended, mlp_out, batch, f"{self.name}.mlp_down")

    def _add(self, residual: torch.Tensor, branch: torch.Tensor, batch: Batch, name: str) -> torch.Tensor:
        return self.add_residual(residual, self.dropout(branch, batch, name), name)


class Head(nn.Module):
    """Logits for this rank's shard of the vocabulary, `ids`."""

    def __init__(self, model_ctx: ModelContext) -> None:
        super().__init__()
        self.norm = Norm(model_ctx, "head.norm")
        self.projection = ReplicatedLinear(model_ctx, "head.projection") if model_ctx.config.embedding_size else None
        # Before the matmul, where it is cheaper and the trainer's fused loss need not know of it.
        self.scale = _optional_scale(model_ctx, 1 / model_ctx.config.logits_divisor)
        self.output = LMHead(model_ctx, "head.output")
        self.ids = model_ctx.shard(HEAD_OUTPUT).slices[0].region[0]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.output(_through(self.norm(hidden), self.projection, self.scale))


class EncoderHead(nn.Module):
    """Gives the final states, the same on every tensor rank. Each of the model's tasks has a layer that reads them.

    `span` and `tag` take any rows; `span` gives a start and an end logit. `pair` and `classify` take `pooled` first
    tokens. A decoder that gives embeddings has it too, with no tasks.
    """

    def __init__(self, model_ctx: ModelContext) -> None:
        super().__init__()
        self.config, self.ops = model_ctx.config, model_ctx.ops
        self.norm = Norm(model_ctx, "head.norm")
        if "mask" in self.config.tasks:
            self.transform = ReplicatedLinear(model_ctx, "head.transform")
            self.activation = Activation(model_ctx, gated=False)
            self.transform_norm = Norm(model_ctx, "head.transform_norm")
            self.output = LMHead(model_ctx, "head.output")
            self.ids = model_ctx.shard(HEAD_OUTPUT).slices[0].region[0]
        if self.config.pooler:
            self.pooler = ReplicatedLinear(model_ctx, "head.pooler")
        if "pair" in self.config.tasks:
            self.pair = ReplicatedLinear(model_ctx, "head.pair")
        if "span" in self.config.tasks:
            self.span = ReplicatedLinear(model_ctx, "head.span")
        if "classify" in self.config.tasks:
            self.classify = ReplicatedLinear(model_ctx, "head.classify")
        if "tag" in self.config.tasks:
            self.tag = ReplicatedLinear(model_ctx, "head.tag")

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.norm(self.ops.gather_tokens(hidden))

    def mask_logits(self, states: torch.Tensor) -> torch.Tensor:
        """The logits of masked words, for this rank's `ids`."""
        return self.output(self.transform_norm(self.activation(self.transform(states))))

    def pooled(self, first_states: torch.Tensor) -> torch.Tensor:
        return (torch.tanh if self.config.pooler == "tanh" else torch.relu)(self.pooler(first_states))


class Model(nn.Module):
    """One tensor rank's shard of one stage, by default of all layers. Parameters have the sharding table's names."""

    def __init__(self, model_ctx: ModelContext, stage: Stage | None = None) -> None:
        super().__init__()
        self.model_ctx, self.stage = model_ctx, stage or stage_of(model_ctx.config)
        if self.stage.first:
            self.embedding = Embedding(model_ctx)
        self.blocks = nn.ModuleDict({str(layer): TransformerLayer(model_ctx, layer) for layer in self.stage.layers})
        if self.stage.last:
            self.head = Head(model_ctx) if model_ctx.config.generates else EncoderHead(model_ctx)
        output = sharding_table(model_ctx.config).get(HEAD_OUTPUT)
        if self.stage.first and self.stage.last and output and output.tied_to:
            self.head.output.weight = self.embedding.tokens.weight
        biased = [module for module in self.modules() if isinstance(module, BiasedAttention)]
        for module in biased[1:]:
            module.weight = biased[0].weight

    def forward(self, inputs: torch.Tensor, batch: Batch, rows: torch.Tensor | None = None) -> torch.Tensor:
        """From ids on the first stage, else from hidden states.

        The last stage gives this rank's logits, or an encoder's final states, for the tokens at `rows`, by default for
        all. The others give all the hidden states.
        """
        ops = self.model_ctx.ops
        hidden = ops.scatter_tokens(self.embedding(inputs, batch)) if self.stage.first else inputs
        for layer in self.blocks.values():
            hidden = ops.run_layer(layer, hidden, batch)
        return self.head(hidden if rows is None else hidden[rows]) if self.stage.last else hidden

    def load(self, weights: Weights) -> Model:
        for name, parameter in self.named_parameters():
            weights.read_shard(name, self.model_ctx.group.size, self.model_ctx.group.rank, parameter)
        return self
