"""The name table: which Hugging Face tensors make up each of ours. Import and export both read it."""

from __future__ import annotations

from dataclasses import dataclass

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface import encoders
from mtnlg.parallel.regions import Region, shape_of, whole, with_axis
from mtnlg.parallel.sharding import stored_params
from mtnlg.weights.qkv_order import qkv_by_group

# Several names: one for each fused segment.
_GPT2: dict[str, tuple[str, ...]] = {
    "embedding.tokens": ("transformer.wte",),
    "embedding.positions": ("transformer.wpe",),
    "attention_norm": ("transformer.h.{}.ln_1",),
    "qkv": ("transformer.h.{}.attn.c_attn",),
    "attention_output": ("transformer.h.{}.attn.c_proj",),
    "mlp_norm": ("transformer.h.{}.ln_2",),
    "mlp_up": ("transformer.h.{}.mlp.c_fc",),
    "mlp_down": ("transformer.h.{}.mlp.c_proj",),
    "head.norm": ("transformer.ln_f",),
    "head.output": ("lm_head",),
}
_LLAMA = {
    "embedding.tokens": ("model.embed_tokens",),
    "attention_norm": ("model.layers.{}.input_layernorm",),
    "qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "attention_output": ("model.layers.{}.self_attn.o_proj",),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm",),
    "mlp_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "mlp_down": ("model.layers.{}.mlp.down_proj",),
    "head.norm": ("model.norm",),
    "head.output": ("lm_head",),
}
_NEOX: dict[str, tuple[str, ...]] = {
    "embedding.tokens": ("gpt_neox.embed_in",),
    "attention_norm": ("gpt_neox.layers.{}.input_layernorm",),
    "qkv": ("gpt_neox.layers.{}.attention.query_key_value",),
    "attention_output": ("gpt_neox.layers.{}.attention.dense",),
    "mlp_norm": ("gpt_neox.layers.{}.post_attention_layernorm",),
    "mlp_up": ("gpt_neox.layers.{}.mlp.dense_h_to_4h",),
    "mlp_down": ("gpt_neox.layers.{}.mlp.dense_4h_to_h",),
    "head.norm": ("gpt_neox.final_layer_norm",),
    "head.output": ("embed_out",),
}
# In a post-norm model, the norm that opens one of our blocks closes what comes before it.
_BERT: dict[str, tuple[str, ...]] = {
    "embedding.tokens": ("bert.embeddings.word_embeddings",),
    "embedding.positions": ("bert.embeddings.position_embeddings",),
    "embedding.segments": ("bert.embeddings.token_type_embeddings",),
    "first_norm": ("bert.embeddings.LayerNorm",),
    "qkv": tuple(f"bert.encoder.layer.{{}}.attention.self.{part}" for part in ("query", "key", "value")),
    "attention_output": ("bert.encoder.layer.{}.attention.output.dense",),
    "mlp_norm": ("bert.encoder.layer.{}.attention.output.LayerNorm",),
    "mlp_up": ("bert.encoder.layer.{}.intermediate.dense",),
    "mlp_down": ("bert.encoder.layer.{}.output.dense",),
    "closing_norm": ("bert.encoder.layer.{}.output.LayerNorm",),
    "head.transform": ("cls.predictions.transform.dense",),
    "head.transform_norm": ("cls.predictions.transform.LayerNorm",),
    "head.output": ("cls.predictions.decoder",),
    "head.pooler": ("bert.pooler.dense",),
    "head.pair": ("cls.seq_relationship",),
    "head.span": ("qa_outputs",),
    "head.classify": ("classifier",),
}
_ENCODERS: dict[str, dict[str, tuple[str, ...]]] = {
    "bert": _BERT,
    "megatron-bert": _BERT
    | {
        "attention_norm": ("bert.encoder.layer.{}.attention.ln",),
        "mlp_norm": ("bert.encoder.layer.{}.ln",),
        "head.norm": ("bert.encoder.ln",),
    },
    "distilbert": {
        "embedding.tokens": ("distilbert.embeddings.word_embeddings",),
        "embedding.positions": ("distilbert.embeddings.position_embeddings",),
        "first_norm": ("distilbert.embeddings.LayerNorm",),
        "qkv": tuple(f"distilbert.transformer.layer.{{}}.attention.{part}_lin" for part in "qkv"),
        "attention_output": ("distilbert.transformer.layer.{}.attention.out_lin",),
        "mlp_norm": ("distilbert.transformer.layer.{}.sa_layer_norm",),
        "mlp_up": ("distilbert.transformer.layer.{}.ffn.lin1",),
        "mlp_down": ("distilbert.transformer.layer.{}.ffn.lin2",),
        "closing_norm": ("distilbert.transformer.layer.{}.output_layer_norm",),
        "head.transform": ("vocab_transform",),
        "head.transform_norm": ("vocab_layer_norm",),
        "head.output": ("vocab_projector",),
        "head.pooler": ("pre_classifier",),
        "head.span": ("qa_outputs",),
        "head.classify": ("classifier",),
    },
}
# BERT holds this bias under two names. A tied model is saved with the first; an untied one computes with the second.
WORD_BIAS, DECODER_BIAS = "cls.predictions.bias", "cls.predictions.decoder.bias"


@dataclass(frozen=True)
class Counterpart:
    """The Hugging Face tensor `key`, which holds `region` of our tensor `name`."""

    key: str
    name: str
    region: Region
    transposed: bool  # GPT-2's blocks store [in, out].
    row_order: tuple[range, ...] = ()  # Where it is not ours.

    @property
    def boxes(self) -> list[Region]:
        """`region`, in the order in which it is stored."""
        return [with_axis(self.region, 0, rows) for rows in self.row_order] or [self.region]

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.region[::-1] if self.transposed else self.region)


def counterparts(config: ModelConfig) -> list[Counterpart]:
    table = _table(config)
    found = []
    for entry in stored_params(config):
        module, _, kind = entry.name.rpartition(".")
        module, layer = _place(config, module)
        if module not in table:
            raise MtnlgError(f"transformers has no model of this kind with {entry.name}. Keep it in mtnlg's format.")
        theirs = table[module]
        sizes = [segment.size for segment in entry.segments] if len(theirs) > 1 else [entry.shape[0]]
        transposed, start = table is _GPT2 and layer is not None and len(entry.shape) == 2, 0
        order = tuple(qkv_by_group(config)) if table is _NEOX and module == "qkv" else ()
        for pattern, size in zip(theirs, sizes, strict=True):
            region = with_axis(whole(entry.shape), 0, range(start, start + size))
            key = f"{pattern.format(layer)}.{kind}"
            keys = [key] if key != DECODER_BIAS else [WORD_BIAS] if config.tied_head else [WORD_BIAS, DECODER_BIAS]
            found += [Counterpart(key, entry.name, region, transposed, order) for key in keys]
            start += size
    return found


def tied_head_key(config: ModelConfig) -> str:
    """Where some files repeat the embedding."""
    return f"{_table(config)['head.output'][0]}.weight"


def is_neox(config: ModelConfig) -> bool:
    return config.positions == "rotary" and not config.gated


def _table(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    if config.is_encoder:
        return _ENCODERS[encoders.model_type(config)]
    return _GPT2 if config.positions == "learned" else _NEOX if is_neox(config) else _LLAMA


def _place(config: ModelConfig, module: str) -> tuple[str, int | None]:
    """The row of the table, and the layer that fills it in."""
    if not module.startswith("blocks."):
        return ("closing_norm", config.layers - 1) if config.post_norm and module == "head.norm" else (module, None)
    _, number, module = module.split(".")
    if config.post_norm and module == "attention_norm":
        return "closing_norm" if int(number) else "first_norm", int(number) - 1
    return module, int(number)
