"""Tiny models and texts for tests. No two sizes are equal, and every parameter has values of its own."""

import functools
import logging.handlers
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from mtnlg.text.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]
TEXT = "\n".join(topics[name] for name in sorted(topics))

_LLAMA_SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 88,
    "max_position_embeddings": 80,
}
_BERT_SIZES = {key: size for key, size in _LLAMA_SIZES.items() if key != "num_key_value_heads"}
_SIZES = {
    "bert": _BERT_SIZES,
    "megatron-bert": _BERT_SIZES,
    "roberta": _BERT_SIZES,
    "distilbert": {"n_layers": 3, "dim": 48, "n_heads": 4, "hidden_dim": 88, "max_position_embeddings": 80},
    "gpt2": {"n_layer": 3, "n_embd": 48, "n_head": 4, "n_positions": 80},
    "gpt_neox": _BERT_SIZES | {"rotary_pct": 0.5},
    "llama": _LLAMA_SIZES,
    "mistral": _LLAMA_SIZES,
    "qwen2": _LLAMA_SIZES,
}


def shared_data(relative):
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        pytest.skip(f"the data set {relative} is not beside this checkout")
    return path


@functools.cache
def tokenizer():
    """301 tokens, which no small tensor size divides."""
    return Tokenizer.train_bpe([TEXT[:50_000]], 301)


@functools.cache
def bert_tokenizer():
    """401 WordPiece tokens."""
    return Tokenizer.train_wordpiece(lambda: [TEXT[:50_000]], 401)


def save_hf_model(folder, kind="gpt2", seed=0, **fields):
    """Save a random transformers model with the tiny tokenizer; return the model, in eager attention mode."""
    import transformers

    special = {"bos_token_id": tokenizer().eos_id, "eos_token_id": tokenizer().eos_id}
    config = transformers.AutoConfig.for_model(kind, **(_SIZES[kind] | {"vocab_size": 301} | special | fields))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return _save(folder, model, tokenizer(), seed)


def save_hf_bert(folder, head="ForPreTraining", kind="bert", seed=0, **fields):
    """Likewise for `bert`, `distilbert` or `megatron-bert`. `head` ends the class's name, as in `ForMaskedLM`."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, **(_SIZES[kind] | {"vocab_size": 401} | fields))
    config._attn_implementation = "eager"
    model = getattr(transformers, type(config).__name__.removesuffix("Config") + head)(config)
    return _save(folder, model, bert_tokenizer(), seed)


def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_norm_weight = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_norm_weight), 0.2, generator=generator)
    return model.eval()


def _save(folder, model, vocabulary, seed):
    randomize(model, seed).save_pretrained(folder)
    vocabulary.save(folder)
    return model


def load_quietly(folder, kind="AutoModelForCausalLM", **options):
    """What that class of transformers loads from `folder`, which it must do without a warning."""
    import transformers

    library, handler = logging.getLogger("transformers"), logging.handlers.BufferingHandler(1000)
    library.addHandler(handler)
    logging.Logger.warning_once.cache_clear()  # It may have warned of the same thing in an earlier model.
    try:
        with warnings.catch_warnings(action="error"):
            loaded = getattr(transformers, kind).from_pretrained(folder, **options)
    finally:
        library.removeHandler(handler)
    assert not [record.getMessage() for record in handler.buffer]  # Missing and unused tensors are logged too.
    return loaded
