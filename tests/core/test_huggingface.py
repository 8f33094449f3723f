import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mtnlg.errors import MtnlgError
from mtnlg.huggingface.config import from_fields, read_config, to_fields
from mtnlg.loader import find_model
from mtnlg.model.attention import CausalBatch
from mtnlg.model.linear import ModelContext
from mtnlg.model.transformer import Model
from mtnlg.parallel.sharding import parameter_count
from mtnlg.presets import PRESETS
from mtnlg_convert.conversion import convert
from support.model_types import DECODERS
from support.tiny import TEXT, save_hf_bert, save_hf_model

# The values of published models, as transformers 4 spells them.
COMMON = {
    "attention_dropout": 0.0,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.43.1",
    "use_cache": True,
}


def published(kind, layers, hidden, heads, kv_heads, ffn, context, vocab, **more):
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "max_position_embeddings": context,
        "vocab_size": vocab,
    }
    return COMMON | {"model_type": kind, "architectures": [f"{kind.title()}ForCausalLM"]} | sizes | more


LLAMA_3_2_1B = published(
    "llama", 16, 2048, 32, 8, 8192, 131072, 128256,
    attention_bias=False, mlp_bias=False, head_dim=64, pretraining_tp=1, rms_norm_eps=1e-5, rope_theta=500000.0,
    tie_word_embeddings=True, bos_token_id=128000, eos_token_id=128001,
    rope_scaling={
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
)  # fmt: skip
QWEN_2_5_1_5B = published(
    "qwen2", 28, 1536, 12, 2, 8960, 32768, 151936,
    max_window_layers=21, sliding_window=32768, use_sliding_window=False, rms_norm_eps=1e-6, rope_theta=1e6,
    tie_word_embeddings=True, bos_token_id=151643, eos_token_id=151645,
)  # fmt: skip
MISTRAL_NEMO = published(
    "mistral", 40, 5120, 32, 8, 14336, 128000, 131072,
    head_dim=128, sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6,
    tie_word_embeddings=False, bos_token_id=1, eos_token_id=2,
)  # fmt: skip


@pytest.mark.parametrize(
    ("fields", "billions"),
    [(LLAMA_3_2_1B, 1.24), (QWEN_2_5_1_5B, 1.54), (MISTRAL_NEMO, 12.25)],
    ids=["llama", "qwen", "mistral"],
)
def test_published_configs_are_read_and_written_back(fields, billions):
    config = from_fields(fields)
    assert round(parameter_count(config) / 1e9, 2) == billions
    assert (config.rope_theta, config.window, config.eos_ids) == (fields["rope_theta"], None, (fields["eos_token_id"],))
    assert to_fields(config)["rope_scaling"] == fields.get("rope_scaling")
    assert from_fields(transformers.AutoConfig.for_model(**fields).to_dict()) == config


def test_a_published_gemma_relies_on_defaults_and_on_transformers_4s_names():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    config = from_fields({"model_type": "gemma3", "text_config": text, "eos_token_id": [1, 106]})
    assert (round(parameter_count(config) / 1e9, 2), config.context, config.eos_ids) == (3.88, 131072, (1, 106))
    assert (config.full_attention_layers, config.rope_scaling.factor) == ((5, 11, 17, 23, 29), 8)
    older = text | {"sliding_window_pattern": 4, "rope_local_base_freq": 70.0, "rope_theta": 900.0}
    assert from_fields(older).window_rope_theta == 70
    spelled_out = from_fields(transformers.AutoConfig.for_model(**older).to_dict())
    assert from_fields(older) == spelled_out.model_copy(update={"bos_id": None, "eos_ids": ()})


@pytest.mark.parametrize("name", ["su", "yarn", "longrope"])
def test_a_published_phi3_gets_the_longrope_factors_of_transformers(name):
    factors = {"type": name, "short_factor": [1.5] * 48, "long_factor": [7.0] * 48}
    fields = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "rope_scaling": factors}
    config = from_fields({"model_type": "phi3", **fields})
    _, magnitude = ROPE_INIT_FUNCTIONS["longrope"](transformers.Phi3Config(**fields))
    assert (config.context, config.rope_scaling.original_context) == (131072, 4096)
    assert (config.rope_scaling.kind, config.rope_scaling.attention_factor) == ("longrope", pytest.approx(magnitude))


@pytest.mark.parametrize("kind", ["gemma3", *dict.fromkeys(fields["model_type"] for fields in DECODERS.values())])
def test_absent_fields_mean_what_they_do_in_transformers(kind):
    spelled_out = from_fields(transformers.AutoConfig.for_model(kind).to_dict())
    assert from_fields({"model_type": kind}) == spelled_out.model_copy(update={"bos_id": None, "eos_ids": ()})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "model_type 'gemma2'"),
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"rope_scaling": {"type": "mrope", "factor": 4.0}}, "rope_scaling of type 'mrope'"),
        ({"rope_scaling": {"type": "longrope", "factor": 4.0}}, "short_factor"),
        ({"layer_types": ["linear_attention"] * 28}, "layer_types holds 'linear_attention'"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 0}, "sliding_window_pattern holds 0"),
        ({"model_type": "gemma3", "text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ({"model_type": "gemma3", "text_config": {"attn_logit_softcapping": 50.0}}, "attn_logit_softcapping"),
        ({"model_type": "gemma3", "text_config": []}, "text_config holds"),
        ({"model_type": "phi3", "rope_scaling": {"type": "linear", "factor": 2.0}}, "only longrope"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0]}, "no_rope_layers has 2 entries"),
        ({"model_type": "opt", "layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ({"model_type": "bloom", "slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact"),
        ({"model_type": "mixtral", "num_local_experts": 0}, "num_local_experts"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, r"num_experts_per_tok \(9\)"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "truncate": False}}, "truncate"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": "much"}}, "factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ({"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2}}, "partial_rotary_factor"),
        ({"layer_types": ["sliding_attention", "full_attention"] * 14}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"eos_token_id": [2, "</s>"]}, "eos_token_id holds '</s>'"),
        ({"num_hidden_layers": "many"}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, r"num_key_value_heads \(5\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(change, named):
    with pytest.raises(MtnlgError, match=named):
        from_fields(change if "model_type" in change else QWEN_2_5_1_5B | change)


@pytest.mark.parametrize(
    ("kind", "fields", "tokens"),
    [
        ("llama", {"attn_logit_softcapping": 5.0, "rope_interleaved": True, "sliding_window": 4}, 80),
        ("llama", {"partial_rotary_factor": 0.5, "auto_map": {"AutoModelForCausalLM": "mine.Model"}}, 80),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0, "finetuned": True}}, 320),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "max_sequence_length": 200}, 200),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 80),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}}, 320),
        (
            "llama",
            {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 4, "mscale": 2, "mscale_all_dim": 1}},
            160,
        ),
        ("mistral", {"attention_bias": True, "add_cross_attention": True}, 80),
        ("gpt2", {"n_head": 2, "num_attention_heads": 6, "rope_theta": 5.0, "layer_types": ["full_attention"] * 3}, 80),
    ],
)
@torch.no_grad()
def test_a_config_means_what_it_does_to_transformers_and_so_does_its_export(tmp_path, kind, fields, tokens):
    save_hf_model(folder := tmp_path / "source", kind)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    convert(folder, tmp_path / "export", to="hf")
    source, ids = find_model(folder), torch.arange(tokens)[None] * 7 % 301
    assert source.config.context == tokens
    ours = Model(ModelContext(source.config)).load(source.weights())(ids[0], CausalBatch(*ids.shape))
    for each in (folder, tmp_path / "export"):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(each)(ids, use_cache=False).logits[0]
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


def test_a_model_that_transformers_cannot_express_is_refused_by_name():
    with pytest.raises(MtnlgError, match="norm='rmsnorm'"):
        to_fields(PRESETS["gpt2-124m"].model_copy(update={"norm": "rmsnorm"}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_2_1B, indent=2), encoding=encoding, newline="\r\n")
    assert read_config(tmp_path) == from_fields(LLAMA_3_2_1B)


@pytest.mark.parametrize("spell", [str, float])
def test_token_ids_are_read_however_the_number_is_spelled(spell):
    config = from_fields(LLAMA_3_2_1B | {"bos_token_id": spell(128000), "eos_token_id": [spell(128001)]})
    assert repr((config.bos_id, config.eos_ids)) == "(128000, (128001,))"


def test_a_bad_token_id_is_blamed_on_the_file_that_holds_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_2_1B))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 2.5}')
    with pytest.raises(MtnlgError, match=r"generation_config\.json: eos_token_id holds 2\.5"):
        read_config(tmp_path)


def test_end_of_turn_tokens_come_from_the_generation_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_2_1B))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [128001, 128009]}')
    assert read_config(tmp_path).eos_ids == (128001, 128009)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transformer.h.1.ln_2.bias": None}, "transformer.h.1.ln_2.bias is missing"),
        ({"transformer.h.3.ln_1.bias": torch.ones(48)}, "no place for .* transformer.h.3.ln_1.bias"),
        ({"transformer.wte.weight": torch.ones(384, 48)}, r"wte.weight has shape \[384, 48\]"),
        ({"lm_head.weight": torch.ones(301, 48)}, "lm_head.weight differs from the embedding"),
        ({"ln_f.bias": torch.ones(48)}, "ln_f.bias is stored twice"),
        ({"transformer.ln_f.bias": torch.ones(48, dtype=torch.int8)}, "ln_f.bias is I8"),
    ],
    ids=["missing", "extra", "wrong shape", "untied", "twice", "integers"],
)
def test_every_stored_tensor_is_accounted_for(tmp_path, change, message):
    save_hf_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | change
    save_file({key: x.clone() for key, x in tensors.items() if x is not None}, tmp_path / "model.safetensors")
    with pytest.raises(MtnlgError, match=message):
        find_model(tmp_path).weights().read("head.norm.bias")


def test_half_precision_data_labelled_as_fp32_is_refused(tmp_path):
    save_hf_model(tmp_path).half().save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"F16"', b'"F32"', 1))
    with pytest.raises(MtnlgError, match=r"transformer\.\S+ has \d+ bytes, which is not .* of F32"):
        find_model(tmp_path).weights()


def resave_as_bin(model, folder, files=1, **options):
    """As transformers once saved: with the tied head, and with some matrices left as transposed views."""
    (folder / "model.safetensors").unlink()
    state = {key: x.T.contiguous().T if x.ndim == 2 and ".1." in key else x for key, x in model.state_dict().items()}
    names = ["pytorch_model.bin"] if files == 1 else [f"pytorch_model-{n}-of-{files}.bin" for n in range(files)]
    weight_map = {key: names[index % files] for index, key in enumerate(state)}
    for name in names:
        torch.save({key: x for key, x in state.items() if weight_map[key] == name}, folder / name, **options)
    if files > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("kind", "files", "zipped"), [("gpt2", 1, False), ("gpt_neox", 3, True), ("bert", 1, True), ("bert", 1, False)]
)
def test_bin_files_hold_what_safetensors_do(tmp_path, kind, files, zipped):
    model = save_hf_bert(tmp_path) if kind == "bert" else save_hf_model(tmp_path, kind)
    before = find_model(tmp_path).weights()
    expected = {name: before.read(name) for name in before.table}
    resave_as_bin(model, tmp_path, files, _use_new_zipfile_serialization=zipped)
    after = find_model(tmp_path).weights()
    assert after.config == before.config
    torch.testing.assert_close({name: after.read(name) for name in after.table}, expected, atol=0, rtol=0)


@pytest.mark.hub
@torch.no_grad()
def test_pythia_matches_transformers():
    source = find_model("EleutherAI/pythia-160m")
    ids = torch.tensor([source.tokenizer().encode(TEXT[:200])])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)(ids).logits[0]
    ours = Model(ModelContext(source.config)).load(source.weights())(ids[0], CausalBatch(*ids.shape))
    # Its logits are near 800, so fp32 leaves about two decimals.
    torch.testing.assert_close(ours.log_softmax(1), theirs.log_softmax(1), atol=0.03, rtol=0)
    assert torch.equal(ours.argmax(1), theirs.argmax(1))


def test_a_deleted_file_is_named_with_a_tensor_that_it_held(tmp_path):
    save_hf_model(tmp_path / "whole").save_pretrained(tmp_path, max_shard_size="100KB")
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(MtnlgError, match=r"model-00002-\S+ is missing, and with it transformer\."):
        find_model(tmp_path).weights()
