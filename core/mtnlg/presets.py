"""Published model shapes, by name."""

from __future__ import annotations

import math
from typing import Any

from mtnlg.config import ModelConfig

GPT2_TOKENIZER, GPT2_VOCABULARY = "openai-community/gpt2", 50257
BERT_TOKENIZER, BERT_VOCABULARY = "google-bert/bert-base-uncased", 30522


def _gpt(layers: int, hidden: int, heads: int, context: int, vocab: int = GPT2_VOCABULARY, **more: Any) -> ModelConfig:
    return ModelConfig(family="gpt", layers=layers, hidden=hidden, heads=heads, context=context, vocab=vocab, **more)


def _scaling_study(layers: int, hidden: int, heads: int) -> ModelConfig:
    """A model of Megatron's scaling studies (arXiv 2104.04473 and 2205.05198)."""
    return _gpt(layers, hidden, heads, 2048, vocab=51200)


def _bert(layers: int, hidden: int, heads: int, **more: Any) -> ModelConfig:
    sizes = {"layers": layers, "hidden": hidden, "heads": heads, "context": 512, "vocab": BERT_VOCABULARY}
    return ModelConfig.model_validate({"family": "bert"} | sizes | more)


PRESETS: dict[str, ModelConfig] = {
    "bert-base": _bert(12, 768, 12),
    "bert-large": _bert(24, 1024, 16),
    "megatron-bert-336m": _bert(24, 1024, 16, post_norm=False, norm_eps=1e-5),
    "megatron-bert-1.3b": _bert(24, 2048, 32, post_norm=False, norm_eps=1e-5),
    "megatron-bert-3.9b": _bert(48, 2560, 40, post_norm=False, norm_eps=1e-5),
    "gpt2-124m": _gpt(12, 768, 12, 1024),
    "megatron-1.2b": _gpt(40, 1536, 16, 1024),
    "megatron-2.5b": _gpt(54, 1920, 20, 1024),
    "megatron-4.2b": _gpt(64, 2304, 24, 1024),
    "megatron-8.3b": _gpt(72, 3072, 32, 1024),
    "megatron-8.3b-24-heads": _gpt(72, 3072, 24, 1024),
    "turing-nlg-17b": _gpt(78, 4256, 28, 1024),
    "gpt3-175b": _gpt(96, 12288, 96, 2048, init_std=0.006),
    "mt-nlg-530b": _gpt(105, 20480, 128, 2048, init_std=math.sqrt(1 / (3 * 20480))),
    "gpt-1.7b": _scaling_study(24, 2304, 24),
    "gpt-3.6b": _scaling_study(30, 3072, 32),
    "gpt-7.5b": _scaling_study(36, 4096, 32),
    "gpt-18.4b": _scaling_study(40, 6144, 48),
    "gpt-22b": _scaling_study(48, 6144, 64),
    "gpt-39.1b": _scaling_study(48, 8192, 64),
    "gpt-76.1b": _scaling_study(60, 10240, 80),
    "gpt-145.6b": _scaling_study(80, 12288, 96),
    "gpt-310.1b": _scaling_study(96, 16384, 128),
    "gpt-529.6b": _scaling_study(105, 20480, 128),
    "gpt-1008b": _scaling_study(128, 25600, 160),
}
