"""Fixtures for the tests that export ONNX pieces, and for those that serve them."""

import functools

import pytest
import torch

from support import tiny
from support.onnx_ranks import states_of

_MODELS = {
    "gpt2": ("gpt2", {"n_layer": 2}),
    # Its MLP's ranks start inside an int4 group, and at tp=3 a KV head is replicated.
    "llama": ("llama", {"num_hidden_layers": 2}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "hidden_act": "gelu"}),
    "mistral": ("mistral", {"sliding_window": 7, "hidden_act": "relu"}),
}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a tiny model's folder, and a function from ids to its logits in transformers."""

    @functools.cache
    def save(name):
        folder, (kind, fields) = tmp_path_factory.mktemp(name), _MODELS[name]
        model = tiny.save_hf_model(folder, kind, **fields).requires_grad_(False)
        return folder, lambda ids: model(ids[None]).logits[0]

    return save


@pytest.fixture(scope="session")
def berts(tmp_path_factory):
    """Gives a tiny encoder's folder, and its final states for `onnx_ranks.ENCODER_BATCH` in transformers."""

    @functools.cache
    def save(kind):
        folder = tmp_path_factory.mktemp(kind)
        layers = {"n_layers" if kind == "distilbert" else "num_hidden_layers": 2}
        return folder, states_of(tiny.save_hf_bert(folder, "ForQuestionAnswering", kind, **layers))

    return save


@pytest.fixture
def ids():
    """With the first and last ids of each rank of two."""
    return torch.cat([torch.tensor([0, 150, 151, 300]), torch.arange(66) * 37 % 301])


@pytest.fixture(autouse=True)
def own_engine_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MTNLG_ENGINES", "")
    monkeypatch.setattr("mtnlg.onnx.trt_engine_cache.cache_folder", lambda _: tmp_path / "cache")
