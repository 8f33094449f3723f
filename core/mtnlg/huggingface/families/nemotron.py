"""Nemotron and Minitron: zero-centred layer norms, squared ReLU, and RoPE on half of a head."""

from mtnlg.huggingface.families.base import Family, usual_fields
from mtnlg.huggingface.families.llama import LLAMA

NEMOTRON = Family(
    model_type="nemotron",
    architecture="NemotronForCausalLM",
    constants=LLAMA.constants | {"norm": "layernorm", "zero_centered_gamma": True, "gated": False},
    fields={
        **LLAMA.fields,
        **usual_fields(hidden=6144, heads=48, ffn=24576, context=4096, vocab=256000),
        **usual_fields(activation="relu2", init_std=0.0134),
        "norm_eps": ("norm_eps", 1e-5),
    },
    defaults={"partial_rotary_factor": 0.5},
    names={**LLAMA.names, "mlp_up": "model.layers.{}.mlp.up_proj"},
    partial_rope=True,
)
