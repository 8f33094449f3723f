"""OPT. Its 350m model is post-norm, and has a narrower embedding with a projection at each end."""

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.families.base import Family, Fields, checked, usual_fields

_LAYER = "model.decoder.layers.{}"


def _derive(config: ModelConfig, unread: Fields) -> Fields:
    if not checked(unread, "layer_norm_elementwise_affine", bool, True):
        raise MtnlgError("layer_norm_elementwise_affine is false, which is not supported. Use another model.")
    return {
        "post_norm": not checked(unread, "do_layer_norm_before", bool, True),
        "embedding_size": None if config.embedding_size == config.hidden else config.embedding_size,
    }


OPT = Family(
    model_type="opt",
    architecture="OPTForCausalLM",
    constants={"family": "gpt"},
    fields={
        **usual_fields(layers=12, hidden=768, heads=12, context=2048, vocab=50272, tied_head=True),
        **dict.fromkeys(["qkv_bias", "output_bias", "mlp_bias"], ("enable_bias", True)),
        "ffn": ("ffn_dim", 3072),
        "activation": ("activation_function", "relu"),
        "embedding_size": ("word_embed_proj_dim", None),
        "init_std": ("init_std", 0.02),
    },
    names={
        "embedding.tokens": "model.decoder.embed_tokens",
        "embedding.projection": "model.decoder.project_in",
        "embedding.positions": "model.decoder.embed_positions",
        "attention_norm": f"{_LAYER}.self_attn_layer_norm",
        "qkv": [f"{_LAYER}.self_attn.{part}_proj" for part in "qkv"],
        "attention_output": f"{_LAYER}.self_attn.out_proj",
        "mlp_norm": f"{_LAYER}.final_layer_norm",
        "mlp_up": f"{_LAYER}.fc1",
        "mlp_down": f"{_LAYER}.fc2",
        "head.norm": "model.decoder.final_layer_norm",
        "head.projection": "model.decoder.project_out",
        "head.output": "lm_head",
    },
    post_norm_names={"mlp_norm": f"{_LAYER}.self_attn_layer_norm", "closing_norm": f"{_LAYER}.final_layer_norm"},
    derive=_derive,
    write=lambda config: {"do_layer_norm_before": not config.post_norm},
    unsupported=("_remove_final_layer_norm",),
    position_offset=lambda _: 2,
)
