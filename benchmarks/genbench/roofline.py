"""The speed that no engine can pass on this machine.

A step costs max(bytes read / bandwidth, operations / peak). It reads every matrix once, and its requests' keys and
values at 16 bits. Attention's operations run at the 16-bit peak, and the rest at that of the weights. All prompts share
one step, and the head runs only for rows that need logits. Quantization scales, activations, norms and sampling
are free. Of a mixture of experts, a step reads as many as its tokens would choose at random.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from genbench.workloads import Workload

WEIGHT_BYTES = {"bf16": 2.0, "int8": 1.0, "int4": 0.5}
ARITHMETIC = {"bf16": "bf16", "int8": "int8", "int4": "int8"}
KV_BYTES = 2


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    query_width: int
    kv_width: int
    mlp_weights: int
    vocabulary: int
    experts: int = 1
    experts_per_token: int = 1

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Shape":
        """From a Hugging Face config of GPT-2, or of a model like Llama or Mixtral."""
        if config["model_type"] == "gpt2":
            hidden = config["n_embd"]
            inner = config.get("n_inner") or 4 * hidden
            return cls(config["n_layer"], hidden, hidden, hidden, 2 * hidden * inner, config["vocab_size"])
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        head_size = config.get("head_dim") or hidden // heads
        kv_width = (config.get("num_key_value_heads") or heads) * head_size
        mlp_weights = 3 * hidden * (config.get("moe_intermediate_size") or config["intermediate_size"])
        sizes = config["num_hidden_layers"], hidden, heads * head_size, kv_width, mlp_weights, config["vocab_size"]
        experts = config.get("num_local_experts") or config.get("num_experts") or 1
        return cls(*sizes, experts, config.get("num_experts_per_tok", 1))

    def layer_weights(self, tokens: int = 1) -> int:
        """Those that any of so many tokens use."""
        used = self.experts * (1 - (1 - self.experts_per_token / self.experts) ** tokens)
        return self.layers * (2 * self.hidden * (self.query_width + self.kv_width) + round(used * self.mlp_weights))

    @property
    def head_weights(self) -> int:
        return self.hidden * self.vocabulary


class Cost(NamedTuple):
    read_bytes: float
    matmul_operations: int
    attention_operations: int


def step_cost(shape: Shape, precision: str, requests: int, cached: int, fed: int) -> Cost:
    """Of a step that feeds `fed` tokens to each request, after its `cached` ones."""
    weight_bytes = (shape.layer_weights(requests * fed) + shape.head_weights) * WEIGHT_BYTES[precision]
    kv_bytes = requests * (cached + fed) * shape.layers * 2 * shape.kv_width * KV_BYTES
    attended_pairs = fed * cached + fed * (fed + 1) // 2
    attention = attended_pairs * shape.layers * 2 * shape.query_width
    matmuls = fed * shape.layer_weights() + shape.head_weights
    return Cost(weight_bytes + kv_bytes, 2 * requests * matmuls, 2 * requests * attention)


def least_seconds(shape: Shape, precision: str, workload: Workload, peaks: dict[str, float]) -> float:
    prompt = workload.prompt_tokens
    steps = [(prompt + done, 1) for done in range(workload.new_tokens)]
    if not workload.decode_only:
        steps = [(0, prompt), *steps[:-1]]
    # 16-bit integers run at half of int8's rate, which on some CPUs is above bf16's.
    matmul_peak, attention_peak = peaks[ARITHMETIC[precision]], max(peaks["bf16"], peaks["int8"] / 2)
    return sum(
        max(read / peaks["bandwidth"], matmuls / matmul_peak + attention / attention_peak)
        for read, matmuls, attention in (step_cost(shape, precision, workload.requests, *step) for step in steps)
    )
