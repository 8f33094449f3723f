"""The real widths that are checked, and a toy copy of each."""

from typing import Any

SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": {"family": "llama", "layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336}
    | {"vocab": 128256, "context": 131072, "rope_theta": 500000.0},
    # Heads of 152.
    "turing-nlg": {"family": "gpt", "layers": 78, "hidden": 4256, "heads": 28, "vocab": 50257, "context": 1024},
    # What one of MT-NLG's eight tensor ranks holds, as a model of its own.
    "530b-rank": {"family": "gpt", "layers": 105, "hidden": 20480, "heads": 16, "head_size": 160, "ffn": 10240}
    | {"vocab": 6283, "context": 2048, "init_std": 0.004},
    "bert-large": {"family": "bert", "layers": 24, "hidden": 1024, "heads": 16, "vocab": 30522, "context": 512},
}
_TOY = {"layers": 1, "hidden": 16, "heads": 2, "kv_heads": 2, "head_size": 8, "ffn": 24, "vocab": 60, "context": 4}


def shape(name: str, is_toy: bool, **changes: Any) -> dict[str, Any]:
    return SHAPES[name] | (_TOY if is_toy else {}) | changes
