"""Qwen3, dense or with experts: Qwen2 with a norm on each query and key head, in place of their biases."""

from dataclasses import replace

from pydantic import PositiveInt

from mtnlg.config import ModelConfig
from mtnlg.huggingface.families.base import Fields, checked, usual_fields
from mtnlg.huggingface.families.llama import ATTENTION_BIAS, FUSED_EXPERTS, LLAMA, QK_NORMS, QWEN2

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    matches=None,
    constants=LLAMA.constants | {"qk_norm": "head"},
    fields={**QWEN2.fields, **ATTENTION_BIAS, **usual_fields(head_size=128)},
    names={**LLAMA.names, **QK_NORMS},
)


def _dense_layers(config: ModelConfig, unread: Fields) -> Fields:
    step = checked(unread, "decoder_sparse_step", PositiveInt, 1)
    listed = checked(unread, "mlp_only_layers", list[int], [])
    return {"dense_layers": [layer for layer in range(config.layers) if layer in listed or (layer + 1) % step]}


QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    fields={
        **{field: row for field, row in QWEN3.fields.items() if field != "window_from_layer"},
        **usual_fields(layers=24, hidden=2048, kv_heads=4, head_size=None, ffn=6144, experts_per_token=8),
        "experts": ("num_experts", 128),
        "expert_ffn": ("moe_intermediate_size", 768),
        "renormalize_routing": ("norm_topk_prob", False),
    },
    names={
        **QWEN3.names,
        "experts.router": "model.layers.{}.mlp.gate",
        "experts.up": [f"model.layers.{{}}.mlp.experts.{{expert}}.{part}_proj" for part in ("gate", "up")],
        "experts.down": "model.layers.{}.mlp.experts.{expert}.down_proj",
    },
    other_names=FUSED_EXPERTS,
    derive=_dense_layers,
    write=lambda config: {
        "use_sliding_window": config.window is not None,
        "moe_intermediate_size": config.expert_width,
        "mlp_only_layers": list(config.dense_layers),
    },
    aliases={"experts": "num_local_experts"},
)
