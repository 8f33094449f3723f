import pytest

from genbench.roofline import Shape, least_seconds, step_cost
from genbench.workloads import ALL_WORKLOADS, WORKLOADS, Workload

TINY = Shape(layers=1, hidden=4, query_width=4, kv_width=2, mlp_weights=52, vocabulary=10)  # 100 + 40 weights.


def test_gpt2_weights_are_counted() -> None:
    shape = Shape.from_config({"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "vocab_size": 50257})
    assert (shape.layer_weights(), shape.head_weights) == (12 * 12 * 768**2, 768 * 50257)


def test_gqa_shrinks_the_weights() -> None:
    config = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 960, "intermediate_size": 2560}
    shape = Shape.from_config(config | {"num_attention_heads": 15, "num_key_value_heads": 5, "vocab_size": 49152})
    norm_weights = 65 * 960
    assert shape.layer_weights() + shape.head_weights + norm_weights == 361_821_120  # SmolLM2-360M.


def test_a_token_uses_only_its_experts_and_many_tokens_all() -> None:
    config = {"model_type": "granitemoe", "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 512}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 49155}
    shape = Shape.from_config(config | {"num_local_experts": 32, "num_experts_per_tok": 8})
    norms_and_routers = 49 * 1024 + 24 * 32 * 1024
    assert shape.layer_weights(512) + shape.head_weights + norms_and_routers == 1_334_628_352  # Granite 3.1 1B.
    assert shape.layer_weights(512) - shape.layer_weights() == 24 * 24 * 3 * 1024 * 512


def test_a_prompt_pays_for_the_head_once_and_for_causal_attention() -> None:
    cost = step_cost(TINY, "int8", requests=1, cached=0, fed=3)
    assert cost == (140 + 3 * 8, 2 * (3 * 100 + 40), 2 * (1 + 2 + 3) * 8)


@pytest.mark.parametrize(("precision", "weight_bytes"), [("bf16", 280), ("int8", 140), ("int4", 70)])
def test_a_batch_shares_the_weights_but_not_the_cache(precision: str, weight_bytes: int) -> None:
    assert step_cost(TINY, precision, requests=5, cached=9, fed=1)[0] == weight_bytes + 5 * 10 * 8


def test_each_step_is_bound_by_its_own_bottleneck() -> None:
    matmuls, attention, decode_bytes = 680, 96, 140 + 4 * 8
    seconds = least_seconds(TINY, "int8", Workload(1, 3, 2), {"bandwidth": 1, "int8": 4, "bf16": 3})
    assert seconds == matmuls / 4 + attention / 3 + decode_bytes


def test_deep_decoding_pays_for_its_cache_and_not_for_its_prompts() -> None:
    workload = Workload(2, 100, 2, decode_only=True)
    seconds = least_seconds(TINY, "int8", workload, {"bandwidth": 1, "int8": 1e9, "bf16": 1e9})
    assert seconds == 2 * 140 + 2 * (101 + 102) * 8
    assert ALL_WORKLOADS["deep"].probe(0).prompt_tokens == 2048


def test_prefill_and_passage_count_prompt_tokens_and_the_others_new_ones() -> None:
    counts = {name: workload.counted_tokens for name, workload in ALL_WORKLOADS.items()}
    assert counts == {"single": 128, "batch": 1024, "prefill": 512, "passage": 4096, "deep": 256}


def test_a_probe_keeps_the_batch_and_a_least_size() -> None:
    probe = WORKLOADS["batch"].probe(1e-6)
    assert (probe.requests, probe.prompt_tokens, probe.new_tokens) == (16, 8, 4)
    assert WORKLOADS["batch"].probe(7) == WORKLOADS["batch"]


def test_prompts_follow_the_seed() -> None:
    batch = WORKLOADS["batch"]
    assert batch.prompts(100, "one") == batch.prompts(100, "one") != batch.prompts(100, "two")
