"""Every type of decoder against transformers: on each back end, and through each conversion."""

import re
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.config import to_fields
from mtnlg.huggingface.families.registry import FAMILIES
from mtnlg.loader import find_model
from mtnlg.model.attention import CausalBatch
from mtnlg.model.linear import ModelContext
from mtnlg.model.transformer import Model
from mtnlg.parallel.sharding import stored_params
from mtnlg.utils.files import staging_folder
from mtnlg.weights import mapped
from mtnlg_convert import streams
from mtnlg_convert.conversion import convert
from mtnlg_convert.inspection import inspect
from mtnlg_convert.source import find_source
from mtnlg_convert.writers import write_huggingface
from mtnlg_serve.backends.base import RankInfo
from support.cpu_models import RandomModel
from support.model_types import DECODERS, EAGER, VARIANTS, save_decoder
from support.served_logits import PROMPT, servable, serve
from support.tiny import ROOT, load_quietly, randomize

IDS = torch.randint(301, (2, 37), generator=torch.Generator().manual_seed(1))
SERVED = [
    (name, backend)
    for backend in ("torch", "cpu", "cuda", "onnxruntime")
    for name, fields in DECODERS.items()
    if backend != "onnxruntime" or "num_local_experts" not in fields
]
every_row = pytest.mark.parametrize("name", DECODERS | VARIANTS)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter.


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def our_logits(folder):
    source = find_model(folder)
    model = Model(ModelContext(source.config)).load(source.weights())
    assert [name for name, _ in model.named_parameters()] == [spec.name for spec in stored_params(source.config)]
    return model(IDS.flatten(), CausalBatch(*IDS.shape)).unflatten(0, IDS.shape)


def assert_served_like_transformers(model, ranks):
    tokens = PROMPT + ranks[0][0]
    # A pass for each token, since with longrope a later token changes the earlier ones' states.
    expected = [model(torch.tensor([tokens[:end]])).logits[0, -1] for end in range(len(PROMPT), len(tokens))]
    assert_same_logits(torch.cat([logits for _, logits in ranks], 1), torch.stack(expected))


def test_the_table_has_every_type():
    decoders = {kind for kind, family in FAMILIES.items() if family.constants["family"] != "bert"}
    assert {fields["model_type"] for fields in DECODERS.values()} == decoders


def test_the_page_on_adding_a_model_shows_a_real_file_and_its_row():
    page = (ROOT / "docs/adding-a-model.md").read_text()
    family, row = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert family == (ROOT / "core/mtnlg/huggingface/families/olmo2.py").read_text()
    assert row in (ROOT / "tests/support/model_types.py").read_text()


@every_row
def test_the_model_definition_gives_the_logits_of_transformers(saved, name):
    folder, model = saved(name)
    assert_same_logits(our_logits(folder), model(IDS).logits)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), SERVED)
def test_one_rank_serves_the_logits_of_transformers(saved, tmp_path, name, backend):
    folder, model = saved(name)
    assert_served_like_transformers(model, [serve(servable(folder, backend, 1, tmp_path), backend, RankInfo())])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), SERVED)
def test_two_uneven_ranks_serve_the_logits_of_transformers(saved, on_two_ranks, name, backend):
    assert_served_like_transformers(saved(name)[1], on_two_ranks(name, backend))


@every_row
def test_resharding_and_export_keep_every_bit_and_transformers_loads_it_quietly(saved, tmp_path, monkeypatch, name):
    monkeypatch.setattr(streams, "CHUNK_ELEMENTS", 5000)  # Tensors take several chunks, as large ones do.
    monkeypatch.setattr(streams, "BAND_BYTES", 14_000)
    monkeypatch.setattr(mapped, "_TILE_ELEMENTS", 3000)
    folder, model = saved(name)
    convert(folder, tmp_path / "first", tp=3)
    convert(tmp_path / "first", tmp_path / "second", tp=2, pp=2)
    convert(tmp_path / "second", tmp_path / "out", to="hf")
    before, after = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "out"))
    if model.config.model_type == "opt":
        before["model.decoder.embed_positions.weight"][:2] = 0  # Only padding reads these rows.
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    exported = load_quietly(tmp_path / "out", **EAGER)
    assert_same_logits(exported(IDS).logits, model(IDS).logits)
    assert type(exported) is type(model) or name == "mistral-no-window"  # That is a Llama.
    assert dict(inspect(find_source(tmp_path / "second", None)))["Checksums"].startswith("all")


@every_row
def test_megatron_gets_the_same_model_or_the_part_that_it_lacks_is_named(saved, tmp_path, name):
    folder, model = saved(name)
    try:
        convert(folder, tmp_path / "megatron", to="megatron")
    except MtnlgError as error:
        assert re.search(r"has no way to say \w+=", str(error))
        assert name not in ("gpt2", "mistral-no-window", "phi3-4k")
    else:
        convert(tmp_path / "megatron", tmp_path / "back")
        assert_same_logits(our_logits(tmp_path / "back"), model(IDS).logits)


@pytest.mark.parametrize("name", [name for name, fields in DECODERS.items() if "num_local_experts" in fields])
def test_experts_are_read_under_the_names_that_transformers_has_in_memory(tmp_path, name):
    model = save_decoder(tmp_path, name, save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(tmp_path / "model.safetensors"))
    assert_same_logits(our_logits(tmp_path), model(IDS).logits)


@pytest.mark.parametrize("old_names", [True, False])
def test_gemma_is_read_from_a_checkpoint_with_a_vision_tower(tmp_path, old_names):
    tower = {"hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = deepcopy(DECODERS["gemma3_text"])
    config = transformers.Gemma3Config(text_config=text, vision_config=tower | {"image_size": 32}, eos_token_id=[1, 9])
    config.mm_tokens_per_image = 4
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config, **EAGER))
    model.save_pretrained(tmp_path / "both", save_original_format=old_names)
    start = "language_model.model." if old_names else "model.language_model."
    assert f"{start}norm.weight" in load_file(tmp_path / "both" / "model.safetensors")
    assert_same_logits(our_logits(tmp_path / "both"), model(IDS).logits)
    convert(tmp_path / "both", tmp_path / "text", to="hf")
    exported = load_quietly(tmp_path / "text", **EAGER)
    assert (exported.config.model_type, exported.config.eos_token_id) == ("gemma3_text", [1, 9])
    assert_same_logits(exported(IDS).logits, model(IDS).logits)


_OWN = {"family": "llama", "layers": 3, "hidden": 36, "heads": 3, "kv_heads": 1, "ffn": 29, "context": 40, "vocab": 301}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("mixtral", {"experts": 5}),
        ("mixtral", {"experts": 3, "experts_per_token": 1, "expert_ffn": 17, "window": 6, "tied_head": True}),
        ("granitemoe", {"experts": 5, "expert_ffn": 17, "qkv_bias": True, "output_bias": True}),
        ("qwen3_moe", {"experts": 5, "qk_norm": "head", "dense_layers": [0], "renormalize_routing": False}),
        ("mistral", {"hidden": 35, "head_size": 8}),
        ("qwen3", {"qk_norm": "head"}),
        ("smollm3", {"window": 6, "full_attention_layers": [0, 2]}),
        ("granite", {"model_type": "granite"}),
        ("phi3", {"rotary_size": 8}),
    ],
    ids=str,
)
def test_a_recipes_own_model_is_exported_as_a_type_that_can_hold_it(tmp_path, kind, fields):
    model, folder = RandomModel(ModelConfig(**_OWN | fields)), tmp_path / "out"
    staging_folder(folder).mkdir()
    write_huggingface(folder, streams.Streams(model, None, weights_only=True), to_fields(model.config), None)
    exported = load_quietly(folder, **EAGER)
    assert exported.config.model_type == kind
    assert_same_logits(exported(IDS[:1]).logits[0], model.torch_logits(IDS[0].tolist()))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"experts": 5, "family": "gpt"}, "mixtral model has no way to say positions='learned'"),
        ({"experts": 5, "dense_layers": [1]}, r"dense_layers=\(1,\)"),
        ({"model_type": "mixtral"}, "num_local_experts must be 1 or more"),
        ({"model_type": "qwen3"}, "qwen3 model has no way to say qk_norm=None"),
        ({"model_type": "mamba"}, "model_type 'mamba' is not supported"),
    ],
    ids=str,
)
def test_a_model_that_no_type_can_hold_is_refused_with_the_cause(fields, cause):
    with pytest.raises(MtnlgError, match=cause):
        to_fields(ModelConfig(**_OWN | fields))
