import os

import pytest
import torch

from tiny import save_hf_model


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Each test runs in Triton's interpreter or on a GPU. One process can do only one of the two."""
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreting != (request.param == "interpreter"):
        pytest.skip(f"TRITON_INTERPRET is {'on' if interpreting else 'off'}")
    return torch.device("cpu" if interpreting else "cuda")


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    return folder, save_hf_model(folder, n_layer=2, n_head=2, scale_attn_by_inverse_layer_idx=True)


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    """Rotary positions, grouped heads and a window, with a context long enough to be split."""
    folder = tmp_path_factory.mktemp("mistral")
    return folder, save_hf_model(folder, "mistral", num_hidden_layers=2, sliding_window=21, max_position_embeddings=300)
