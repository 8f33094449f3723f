"""Mixtral: Mistral with experts."""

from mtnlg.huggingface.families.base import Family, usual_fields
from mtnlg.huggingface.families.llama import FUSED_EXPERTS, LLAMA, MISTRAL

MIXTRAL = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    matches=lambda config: config.experts > 0,
    constants=LLAMA.constants,
    fields={
        **MISTRAL.fields,
        **usual_fields(window=None, experts=8, experts_per_token=2),
        "norm_eps": ("rms_norm_eps", 1e-5),
    },
    defaults={"rope_theta": 1e6},
    names={
        **LLAMA.names,
        "experts.router": "model.layers.{}.block_sparse_moe.gate",
        "experts.up": [f"model.layers.{{}}.block_sparse_moe.experts.{{expert}}.{part}" for part in ("w1", "w3")],
        "experts.down": "model.layers.{}.block_sparse_moe.experts.{expert}.w2",
    },
    other_names=FUSED_EXPERTS,
    renamed={r"\.mlp\.": ".block_sparse_moe."},
    write=lambda config: {"intermediate_size": config.expert_width},
    aliases={"experts": "num_experts"},
)
