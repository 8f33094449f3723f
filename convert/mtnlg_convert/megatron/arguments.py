"""Megatron's saved `args` to and from `ModelConfig`. What cannot be carried over exactly is refused by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.rope import rope_fraction
from mtnlg.parallel.sharding import sharding_table
from mtnlg.utils.validation import describe
from mtnlg.weights.torch_file.reader import PickleStub
from mtnlg_convert.megatron.names import Form

Arguments = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]

# Our field: their names for it, the first of which we write.
_FIELDS = {
    "layers": ("num_layers",),
    "hidden": ("hidden_size",),
    "heads": ("num_attention_heads",),
    "context": ("max_position_embeddings", "seq_length"),
    "ffn": ("ffn_hidden_size",),
    "head_size": ("kv_channels",),
    "norm_eps": ("norm_epsilon", "layernorm_epsilon"),
    "init_std": ("init_method_std",),
}
_REQUIRED = ("layers", "hidden", "heads", "context")
# Each of these changes the network unless it is off. Some come from Megatron's forks.
_SWITCHES = """
    activation_func_clamp_value apply_layernorm_1p attention_output_gate attn_logit_softcapping decoder_num_layers
    decoder_seq_length embed_layernorm enable_mup experimental_attention_variant final_logit_softcapping
    glu_activation glu_linear_offset hybrid_override_pattern is_hybrid_model layernorm_zero_centered_gamma
    mtp_num_layers multi_latent_attention no_rope_freq parallel_attn prefix_lm qk_l2_norm qk_layernorm quick_geglu
    retro_add_retriever rotary_interleaved sliding_window_size softmax_scale squared_relu use_alibi_position_embeddings
    use_mup use_post_ln window_attn_skip_freq
""".split()  # noqa: SIM905
_REQUIRED_VALUES = {"softmax_type": "vanilla", "embedding_multiplier": 1.0}
_BIGSCIENCE_POSITIONS = {1: "rotary", 2: "absolute", 3: "alibi"}
SPECIAL_IDS = "mtnlg_special_ids"  # Megatron keeps none, and a chat model has more than its tokenizer tells.
_OWN_FIELDS = ("bos_id", "eos_ids", "generation", "model_type")


def first_given(args: Arguments, *names: str, default: Any = None) -> Any:
    return next((args[name] for name in names if args.get(name) is not None), default)


def positive_arg(args: Arguments, *names: str, default: int) -> int:
    value = first_given(args, *names, default=default)
    if not isinstance(value, int) or not 0 < value < 2**31:
        raise MtnlgError(f"its argument {names[0]} holds {value!r}, which is no count. Copy it again.")
    return value


def check_supported(args: Arguments) -> None:
    refused = [name for name in _SWITCHES if args.get(name)]
    refused += [name for name, value in _REQUIRED_VALUES.items() if args.get(name) not in (None, value)]
    experts = first_given(args, "num_experts", "num_moe_experts")
    # Megatron-DeepSpeed says [1] for a dense model.
    if experts and experts != 1 and not (isinstance(experts, list) and set(experts) == {1}):
        refused.append("num_experts" if args.get("num_experts") else "num_moe_experts")
    if args.get("gated_linear_unit") and not args.get("swiglu"):
        refused.append("gated_linear_unit")
    if refused:
        raise _unsupported(refused[0], args[refused[0]])


def to_config(args: Arguments, shapes: Shapes, vocab: int) -> ModelConfig:
    """`shapes`, of the stored parameters, tell the family and BERT's heads."""
    ours = {field: value for field, names in _FIELDS.items() if (value := first_given(args, *names)) is not None}
    if absent := [_FIELDS[field][0] for field in _REQUIRED if field not in ours]:
        raise MtnlgError(f"its arguments lack {absent[0]}. Add it to the `args` of its first file.")
    bias = bool(first_given(args, "add_bias_linear", default=not args.get("disable_bias_linear")))
    tanh_gelu = args.get("bias_gelu_fusion") or args.get("openai_gelu")
    ours = {"norm_eps": 1e-5, "ffn": 4 * positive_arg(args, "hidden_size", default=1)} | ours
    ours |= {
        "vocab": vocab,
        "norm": str(first_given(args, "normalization", default="layernorm")).lower(),
        "activation": "silu" if args.get("swiglu") else "gelu_tanh" if tanh_gelu else "gelu",
        "gated": bool(args.get("swiglu")),
        "qkv_bias": bias or bool(args.get("add_qkv_bias")),
        "output_bias": bias,
        "mlp_bias": bias,
        "tied_head": not args.get("untie_embeddings_and_output_weights"),
        "post_norm": bool(args.get("apply_residual_connection_post_layernorm")),
    }
    if groups := args.get("num_query_groups") if args.get("group_query_attention") else args.get("num_key_value_heads"):
        ours["kv_heads"] = groups
    if window := args.get("window_size"):
        if not isinstance(window, tuple | list) or list(window[1:]) != [0] or not isinstance(window[0], int):
            raise _unsupported("window_size", window)
        ours["window"] = window[0] + 1 if window[0] >= 0 else None
    ours |= _positions(args) | _encoder_parts(shapes)
    if ours["post_norm"] and "family" not in ours:
        raise _unsupported("apply_residual_connection_post_layernorm", True)
    ours.setdefault("family", "llama" if ours["gated"] and ours["positions"] == "rotary" else "gpt")
    if isinstance(special := args.get(SPECIAL_IDS), dict):
        ours |= {field: special[field] for field in _OWN_FIELDS if field in special}
    try:
        return ModelConfig.model_validate(ours)
    except ValidationError as error:
        raise MtnlgError(f"its arguments describe no model that is supported ({describe(error)}).") from error


def to_arguments(config: ModelConfig, form: Form) -> Arguments:
    """What Megatron's own checks, its converters and transformers' converters look up."""
    rotary, scaling = config.positions == "rotary", config.rope_scaling
    tanh_gelu, legacy = config.activation == "gelu_tanh", form == "legacy"
    # The fused GELU is the tanh form, and the only one in Megatron-Core. BERT's head does not use it.
    fused = tanh_gelu and config.mlp_bias and not (legacy and config.is_encoder)
    llama3 = scaling if scaling and scaling.kind == "llama3" and not legacy else None
    args: Arguments = {names[0]: getattr(config, field) for field, names in _FIELDS.items()}
    args |= {
        "encoder_num_layers": config.layers,
        "seq_length": config.context,
        "layernorm_epsilon": config.norm_eps,
        "normalization": {"layernorm": "LayerNorm", "rmsnorm": "RMSNorm"}[config.norm],
        "group_query_attention": config.kv_heads != config.heads,
        "num_query_groups": config.kv_heads,
        "swiglu": config.gated,
        "bias_gelu_fusion": fused,
        "openai_gelu": tanh_gelu and legacy and not fused,
        "add_bias_linear": config.output_bias,
        "add_qkv_bias": config.qkv_bias and not config.output_bias,
        "untie_embeddings_and_output_weights": not config.tied_head,
        "apply_residual_connection_post_layernorm": config.post_norm and config.is_encoder,
        "apply_query_key_layer_scaling": False,
        "bert_binary_head": "pair" in config.tasks,
        "position_embedding_type": "rope" if rotary else "learned_absolute",
        "add_position_embedding": True,
        "use_rotary_position_embeddings": rotary,
        "rotary_base": config.rope_theta,
        "use_rope_scaling": llama3 is not None,
        "rope_scaling_factor": llama3.factor if llama3 else 8.0,
        "rotary_percent": rope_fraction(config),
        "rotary_seq_len_interpolation_factor": scaling.factor if scaling and scaling.kind == "linear" else None,
        "use_legacy_models": legacy,
        "transformer_impl": "transformer_engine" if form == "te" else "local",
        "orig_vocab_size": config.vocab,
        SPECIAL_IDS: {field: getattr(config, field) for field in _OWN_FIELDS},
    }
    shapes = {name: entry.shape for name, entry in sharding_table(config).items()}
    fields = config.model_dump()
    if lost := [f"{field}={fields[field]!r}" for field in config.differences(to_config(args, shapes, config.vocab))]:
        raise MtnlgError(f"The Megatron export has no way to say {', '.join(lost)}. Keep it in mtnlg's format.")
    built = ((("mask", "pair"), 2, "tanh"), (("mask",), 0, None), (("classify",), 2, "tanh"))
    if config.is_encoder and (config.tasks, config.segments, config.pooler) not in built:
        raise MtnlgError(
            f"Megatron builds no BERT with the tasks {list(config.tasks)}, {config.segments} segments and "
            f"{'a' if config.pooler else 'no'} pooler. Keep it in mtnlg's format, or use --to hf."
        )
    if not legacy and (config.post_norm or "classify" in config.tasks):
        raise MtnlgError(
            f"Megatron-Core builds no BERT with {'post_norm=True' if config.post_norm else 'a classifier'}. "
            "Use --to megatron-legacy for Megatron-LM up to 0.17, or --to hf."
        )
    if legacy and config.rope_theta != 10000:
        raise MtnlgError(f"Megatron-LM's legacy model ignores rope_theta={config.rope_theta}. Use --to megatron.")
    return args


def launch_flags(args: Arguments, form: Form, encoder: bool) -> str:
    """What Megatron-LM needs on its command line. --use-checkpoint-args restores only the other arguments."""
    valued = ["tensor_model_parallel_size", "pipeline_model_parallel_size", "transformer_impl", "norm_epsilon"]
    valued += ["rotary_seq_len_interpolation_factor", *["rope_scaling_factor"] * args["use_rope_scaling"]]
    switches = {
        "--use-rope-scaling": args["use_rope_scaling"],
        "--no-bias-gelu-fusion": not args["bias_gelu_fusion"] and not args["swiglu"],
        "--openai-gelu": args["openai_gelu"],
        "--apply-residual-connection-post-layernorm": args["apply_residual_connection_post_layernorm"],
        "--bert-no-binary-head": encoder and not args["bert_binary_head"],
        "--spec local": encoder and form == "local",
        "--no-persist-layer-norm": form == "local",
        "--use-legacy-models --ckpt-format torch": form == "legacy",
    }
    flags = [f"--{name.replace('_', '-')} {str(args[name]).removesuffix('.0')}" for name in valued if args[name]]
    return " ".join(["--use-checkpoint-args", *flags, *(flag for flag, needed in switches.items() if needed)])


def _unsupported(name: str, value: Any) -> MtnlgError:
    return MtnlgError(
        f"it was trained with {name}={value!r}, which changes the model's results and is not supported. "
        "Use another checkpoint."
    )


def uses_rope(args: Arguments) -> bool:
    kind = first_given(args, "position_embedding_type", default="absolute")
    if isinstance(kind, PickleStub) and kind.stub_args:  # An enum's value or, from some Pythons, its name.
        kind = _BIGSCIENCE_POSITIONS.get(kind.stub_args[-1], kind.stub_args[-1])
    if kind not in ("learned_absolute", "absolute", "rope", "rotary"):
        raise _unsupported("position_embedding_type", kind)
    return kind in ("rope", "rotary") or bool(args.get("use_rotary_position_embeddings"))


def _positions(args: Arguments) -> dict[str, Any]:
    if not uses_rope(args):
        if args.get("add_position_embedding") is False:
            raise _unsupported("add_position_embedding", False)
        return {"positions": "learned"}
    theta = first_given(args, "rotary_base", "rope_theta", "rotary_theta", default=10000.0)
    ours = {"positions": "rotary", "rope_theta": theta}
    if not isinstance(fraction := first_given(args, "rotary_percent", default=1), int | float):
        raise _unsupported("rotary_percent", fraction)
    if fraction < 1:
        usual = positive_arg(args, "hidden_size", default=1) // positive_arg(args, "num_attention_heads", default=1)
        ours["rotary_size"] = int(positive_arg(args, "kv_channels", default=usual) * fraction)
    factor = args.get("rotary_seq_len_interpolation_factor")
    if interpolated := factor and (factor != 1 or SPECIAL_IDS in args):
        ours["rope_scaling"] = {"kind": "linear", "factor": factor}
    if args.get("use_rope_scaling"):
        if interpolated:
            raise _unsupported("use_rope_scaling and rotary_seq_len_interpolation_factor", factor)
        ours["rope_scaling"] = {"kind": "llama3", "factor": first_given(args, "rope_scaling_factor", default=8.0)}
    return ours


def _encoder_parts(shapes: Shapes) -> dict[str, Any]:
    def rows(module: str) -> int:
        return next(iter(shapes.get(f"{module}.weight", ())), 0)

    heads = {"mask": "head.transform", "pair": "head.pair", "classify": "head.classify"}
    tasks = [task for task, module in heads.items() if rows(module)]
    if not tasks and not rows("head.pooler"):
        return {}
    return {
        "family": "bert",
        "tasks": tasks,
        "segments": rows("embedding.segments"),
        "pooler": "tanh" if rows("head.pooler") else None,
        "labels": [f"LABEL_{index}" for index in range(rows("head.classify"))],
    }
