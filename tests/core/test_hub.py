import pytest
import torch
from safetensors.torch import load_file

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from support import tiny


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """A cache as `hf download` leaves it: with no note of the files that the model lacks."""
    model, commit = tmp_path / "models--owner--tiny", "a" * 40
    tiny.save_hf_model(model / "snapshots" / commit, "gpt2")
    (model / "refs").mkdir()
    (model / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return model / "snapshots" / commit


def test_a_downloaded_model_opens_offline(snapshot):
    assert find_model("owner/tiny").folder == snapshot


def test_a_model_with_only_a_bin_file_opens_too(snapshot):
    tensors = load_file(snapshot / "model.safetensors")
    torch.save(tensors, snapshot / "pytorch_model.bin")
    (snapshot / "model.safetensors").unlink()
    assert torch.equal(find_model("owner/tiny").weights().read("head.norm.bias"), tensors["transformer.ln_f.bias"])


def test_offline_errors_name_what_is_missing(snapshot):
    with pytest.raises(MtnlgError, match="HF_HUB_OFFLINE is set"):
        find_model("owner/other")
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(MtnlgError, match="safetensors"):
        find_model("owner/tiny")
