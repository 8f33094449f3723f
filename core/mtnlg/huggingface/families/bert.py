"""BERT, DistilBERT and Megatron-BERT."""

from collections.abc import Collection
from dataclasses import replace

from mtnlg.huggingface.encoders import model_type, read_encoder
from mtnlg.huggingface.families.base import Family, Fields, usual_fields, usual_names

_FIELDS = {
    **usual_fields(layers=12, hidden=768, heads=12, context=512, vocab=30522, ffn=3072),
    **usual_fields(activation="gelu", tied_head=True, init_std=0.02),
    "segments": ("type_vocab_size", 2),
    "norm_eps": ("layer_norm_eps", 1e-12),
}
# In a post-norm model, the norm that opens one of our layers closes their previous layer, or their embedding.
_NAMES: dict[str, str | list[str]] = {
    "embedding.tokens": "bert.embeddings.word_embeddings",
    "embedding.positions": "bert.embeddings.position_embeddings",
    "embedding.segments": "bert.embeddings.token_type_embeddings",
    "first_norm": "bert.embeddings.LayerNorm",
    "qkv": [f"bert.encoder.layer.{{}}.attention.self.{part}" for part in ("query", "key", "value")],
    "attention_output": "bert.encoder.layer.{}.attention.output.dense",
    "mlp_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
    "mlp_up": "bert.encoder.layer.{}.intermediate.dense",
    "mlp_down": "bert.encoder.layer.{}.output.dense",
    "closing_norm": "bert.encoder.layer.{}.output.LayerNorm",
    "head.transform": "cls.predictions.transform.dense",
    "head.transform_norm": "cls.predictions.transform.LayerNorm",
    "head.output": "cls.predictions.decoder",
    "head.pooler": "bert.pooler.dense",
    "head.pair": "cls.seq_relationship",
    "head.span": "qa_outputs",
    "head.classify": "classifier",
    "head.tag": "classifier",
}


def _read_distilbert(unread: Fields, keys: Collection[str]) -> Fields:
    ours = read_encoder(unread, keys)
    return ours | {"pooler": "relu" if "classify" in ours["tasks"] else None}


BERT = Family(
    model_type="bert",
    architecture="Bert",
    matches=lambda config: config.is_encoder,
    constants={"family": "bert", "post_norm": True},
    fields=_FIELDS,
    names=_NAMES,
    read=read_encoder,
    unsupported=("add_cross_attention",),
)
DISTILBERT = Family(
    model_type="distilbert",
    architecture="DistilBert",
    matches=lambda config: config.is_encoder and model_type(config) == "distilbert",
    constants=BERT.constants | {"segments": 0},
    fields={
        **usual_fields(context=512, vocab=30522, tied_head=True, init_std=0.02),
        "layers": ("n_layers", 6),
        "hidden": ("dim", 768),
        "heads": ("n_heads", 12),
        "ffn": ("hidden_dim", 3072),
        "activation": ("activation", "gelu"),
    },
    names={
        "embedding.tokens": "distilbert.embeddings.word_embeddings",
        "embedding.positions": "distilbert.embeddings.position_embeddings",
        "first_norm": "distilbert.embeddings.LayerNorm",
        "qkv": [f"distilbert.transformer.layer.{{}}.attention.{part}_lin" for part in "qkv"],
        "attention_output": "distilbert.transformer.layer.{}.attention.out_lin",
        "mlp_norm": "distilbert.transformer.layer.{}.sa_layer_norm",
        "mlp_up": "distilbert.transformer.layer.{}.ffn.lin1",
        "mlp_down": "distilbert.transformer.layer.{}.ffn.lin2",
        "closing_norm": "distilbert.transformer.layer.{}.output_layer_norm",
        "head.transform": "vocab_transform",
        "head.transform_norm": "vocab_layer_norm",
        "head.output": "vocab_projector",
        "head.pooler": "pre_classifier",
        "head.span": "qa_outputs",
        "head.classify": "classifier",
        "head.tag": "classifier",
    },
    read=_read_distilbert,
    aliases=usual_names("layers", "hidden", "heads"),
)
MEGATRON = replace(
    BERT,
    model_type="megatron-bert",
    architecture="MegatronBert",
    matches=lambda config: config.is_encoder and not config.post_norm,
    constants={"family": "bert", "post_norm": False},
    fields=_FIELDS | usual_fields(layers=24, hidden=1024, heads=16, vocab=29056, ffn=4096),
    names=_NAMES
    | {
        "attention_norm": "bert.encoder.layer.{}.attention.ln",
        "mlp_norm": "bert.encoder.layer.{}.ln",
        "head.norm": "bert.encoder.ln",
    },
)
