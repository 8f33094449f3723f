"""Granite, dense or with experts: a Llama with four multipliers."""

from dataclasses import replace

from mtnlg.huggingface.families.base import Family, usual_fields
from mtnlg.huggingface.families.llama import ATTENTION_BIAS, COMMON_FIELDS, LLAMA

_MULTIPLIERS = {
    "embedding_multiplier": ("embedding_multiplier", 1.0),
    "residual_multiplier": ("residual_multiplier", 1.0),
    "attention_multiplier": ("attention_multiplier", 1.0),
    "logits_divisor": ("logits_scaling", 1.0),
}
GRANITE = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    constants=LLAMA.constants,
    fields={**LLAMA.fields, **_MULTIPLIERS},
    names=LLAMA.names,
    write=lambda config: {"attention_multiplier": config.attention_scale(0)},
)
GRANITE_MOE = replace(
    GRANITE,
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    fields=COMMON_FIELDS | ATTENTION_BIAS | _MULTIPLIERS | usual_fields(experts=8, experts_per_token=2),
    names={
        **LLAMA.names,
        "experts.router": "model.layers.{}.block_sparse_moe.router.layer",
        "experts.up": "model.layers.{}.block_sparse_moe.input_linear",
        "experts.down": "model.layers.{}.block_sparse_moe.output_linear",
    },
    renamed={
        r"experts\.gate_up_proj": "input_linear",
        r"experts\.down_proj": "output_linear",
        r"router\.weight": "router.layer.weight",
    },
    write=lambda config: GRANITE.write(config) | {"intermediate_size": config.expert_width},
)
