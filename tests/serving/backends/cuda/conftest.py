import math
import os

import pytest
import torch

from support.tiny import save_hf_bert, save_hf_model


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Each test runs in Triton's interpreter or on a GPU. One process can do only one of the two."""
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreting != (request.param == "interpreter"):
        pytest.skip(f"TRITON_INTERPRET is {'on' if interpreting else 'off'}")
    return torch.device("cpu" if interpreting else "cuda")


@pytest.fixture
def nan_in_new_memory(monkeypatch):
    def poisoned(make):
        def make_poisoned(*args, **options):
            tensor = make(*args, **options)
            return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

        return make_poisoned

    monkeypatch.setattr(torch, "empty", poisoned(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))


@pytest.fixture
def launches(device, monkeypatch):
    """Gives what a call would launch, in the terms that a CUDA graph fixes."""
    if device.type == "cuda":
        pytest.skip("a GPU replays real graphs")
    from triton.runtime.interpreter import GridExecutor

    def of(call, *arguments):
        def record(self, *args, **options):
            described = [
                (x.data_ptr() if x.dtype == torch.int64 else x.shape) if torch.is_tensor(x) else x for x in args
            ]
            found.append((self.fn.__name__, self.grid, described, options))

        found = []
        monkeypatch.setattr(GridExecutor, "__call__", record)
        call(*arguments)
        return found

    return of


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    return folder, save_hf_model(folder, n_layer=2, n_head=2, scale_attn_by_inverse_layer_idx=True)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, save_hf_bert(folder, num_hidden_layers=2, num_attention_heads=2)


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    """RoPE, GQA and a sliding window, with a context long enough for split-KV."""
    folder = tmp_path_factory.mktemp("mistral")
    return folder, save_hf_model(folder, "mistral", num_hidden_layers=2, sliding_window=21, max_position_embeddings=300)
