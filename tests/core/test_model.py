import pytest
import torch

from mtnlg.huggingface.config import from_fields, to_fields
from mtnlg.loader import find_model
from mtnlg.model.attention import CausalBatch
from mtnlg.model.linear import ModelContext
from mtnlg.model.transformer import Model
from mtnlg.parallel.sharding import stored_params
from support.tiny import save_hf_model

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 40,
}
ARCHITECTURES = [
    ("gpt2", {}),
    ("gpt2", {"scale_attn_weights": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"reorder_and_upcast_attn": True}),
    ("gpt2", {"tie_word_embeddings": False}),
    ("gpt2", {"activation_function": "gelu"}),
    ("gpt2", {"activation_function": "gelu_fast"}),
    ("gpt2", {"activation_function": "relu", "n_inner": 70, "layer_norm_epsilon": 0.01}),
    ("llama", {}),
    ("llama", {"tie_word_embeddings": True, "head_dim": 20, "rms_norm_eps": 0.01}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    ("llama", {"rope_parameters": LLAMA3}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}}),
    ("mistral", {"sliding_window": 5}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
]


@pytest.mark.parametrize(("kind", "fields"), ARCHITECTURES, ids=str)
def test_logits_match_transformers(tmp_path, kind, fields):
    theirs = save_hf_model(tmp_path, kind, **fields)
    source = find_model(tmp_path)
    ours = Model(ModelContext(source.config)).load(source.weights())
    ids = torch.randint(301, (2, 37), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        logits = ours(ids.flatten(), CausalBatch(2, 37))
        torch.testing.assert_close(logits, theirs(ids).logits.flatten(0, 1), atol=1e-4, rtol=0)
    assert [name for name, _ in ours.named_parameters()] == [spec.name for spec in stored_params(source.config)]
    # The generation config has a file of its own.
    assert from_fields(to_fields(source.config)) == source.config.model_copy(update={"generation": None})
