"""RoBERTa, XLM-RoBERTa and MPNet. Their positions start after the pad token's id."""

from collections.abc import Collection
from dataclasses import replace

from pydantic import NonNegativeInt

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.encoders import read_encoder
from mtnlg.huggingface.families.base import Family, Fields, Names, checked, usual_fields
from mtnlg.huggingface.families.bert import BERT
from mtnlg.parallel.sharding import RELATIVE_BUCKETS


def _names(root: str) -> Names:
    def renamed(name: str) -> str:
        return name.replace("bert.", f"{root}.")

    return {
        **{ours: renamed(x) if isinstance(x, str) else list(map(renamed, x)) for ours, x in BERT.names.items()},
        "head.transform": "lm_head.dense",
        "head.transform_norm": "lm_head.layer_norm",
        "head.output": "lm_head.decoder",
        "classifier's pooler": "classifier.dense",
        "head.classify": "classifier.out_proj",
    }


def _read(unread: Fields, keys: Collection[str]) -> Fields:
    ours = read_encoder(unread, keys)
    if ours["tasks"]:  # No head reads the base model's pooler, which old checkpoints hold all the same.
        ours["pooler"] = "tanh" if "classify" in ours["tasks"] else None
    return ours


def _offset(config: ModelConfig) -> int:
    return 0 if config.pad_id is None else config.pad_id + 1


def _derive(config: ModelConfig, unread: Fields) -> Fields:
    if "mask" in config.tasks and config.activation != "gelu":
        raise MtnlgError("hidden_act must be gelu with a masked-LM head, which always uses that. Use another model.")
    if config.relative_bias and unread.get("relative_attention_num_buckets", RELATIVE_BUCKETS) != RELATIVE_BUCKETS:
        raise MtnlgError(f"relative_attention_num_buckets must be {RELATIVE_BUCKETS}. Use another model.")
    pad_id = 1 if config.relative_bias else checked(unread, "pad_token_id", NonNegativeInt, 1)  # MPNet's is fixed.
    return {"pad_id": pad_id, "context": config.context - pad_id - 1}


ROBERTA = Family(
    model_type="roberta",
    architecture="Roberta",
    matches=lambda config: config.pad_id is not None,
    constants=BERT.constants,
    fields={**BERT.fields, **usual_fields(vocab=50265)},
    names=_names("roberta"),
    defaults={"bos_token_id": 0, "eos_token_id": 2},
    read=_read,
    derive=_derive,
    write=lambda config: {"pad_token_id": config.pad_id, "max_position_embeddings": config.context + _offset(config)},
    unsupported=BERT.unsupported,
    position_offset=_offset,
)
XLM_ROBERTA = replace(ROBERTA, model_type="xlm-roberta", architecture="XLMRoberta", matches=None, fields=BERT.fields)
MPNET = replace(
    ROBERTA,
    model_type="mpnet",
    architecture="MPNet",
    matches=lambda config: config.relative_bias,
    constants=BERT.constants | {"segments": 0, "relative_bias": True},
    fields={ours: x for ours, x in BERT.fields.items() if ours != "segments"} | usual_fields(vocab=30527),
    names={
        **_names("mpnet"),
        "qkv": [f"mpnet.encoder.layer.{{}}.attention.attn.{part}" for part in "qkv"],
        "attention.core": "mpnet.encoder.relative_attention_bias",
        "attention_output": "mpnet.encoder.layer.{}.attention.attn.o",
        "mlp_norm": "mpnet.encoder.layer.{}.attention.LayerNorm",
    },
    unsupported=(),
)
