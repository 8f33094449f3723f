"""The default model. It needs no download, and its steps are so short that the front end bears the load."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from mtnlg.text.tokenizer import Tokenizer
from soaking.mix import TEXT

_VOCABULARY, _LAYERS, _HIDDEN, _KV, _INNER = 1001, 2, 64, 32, 160
_SHAPES = {
    "input_layernorm": (_HIDDEN,),
    "self_attn.q_proj": (_HIDDEN, _HIDDEN),
    "self_attn.k_proj": (_KV, _HIDDEN),
    "self_attn.v_proj": (_KV, _HIDDEN),
    "self_attn.o_proj": (_HIDDEN, _HIDDEN),
    "post_attention_layernorm": (_HIDDEN,),
    "mlp.gate_proj": (_INNER, _HIDDEN),
    "mlp.up_proj": (_INNER, _HIDDEN),
    "mlp.down_proj": (_HIDDEN, _INNER),
}
_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


def save_random_chat_model(folder: Path) -> None:
    """A Llama in Hugging Face's format."""
    tokenizer = Tokenizer.train_bpe([TEXT[:100_000]], _VOCABULARY)
    tokenizer.save(folder)
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": _TEMPLATE}))
    config = {
        "model_type": "llama",
        "vocab_size": _VOCABULARY,
        "num_hidden_layers": _LAYERS,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_attention_heads": 4,
        "num_key_value_heads": 4 * _KV // _HIDDEN,
        "max_position_embeddings": 2048,
        "bos_token_id": tokenizer.eos_id,
        "eos_token_id": tokenizer.eos_id,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(_LAYERS) for name, shape in _SHAPES.items()}
    shapes |= {
        "model.embed_tokens": (_VOCABULARY, _HIDDEN),
        "model.norm": (_HIDDEN,),
        "lm_head": (_VOCABULARY, _HIDDEN),
    }
    random = np.random.default_rng(0)
    weights = {name: random.normal(len(shape) == 1, 0.2, shape) for name, shape in shapes.items()}
    save_file({f"{name}.weight": x.astype(np.float32) for name, x in weights.items()}, folder / "model.safetensors")
