"""Encoders' configs and older files, beside transformers. Their results are compared in model_types/."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mtnlg.config import ModelConfig, Pooling
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.config import from_fields
from mtnlg.loader import find_model
from mtnlg.parallel.sharding import parameter_count
from mtnlg.presets import PRESETS
from mtnlg_convert.conversion import convert
from support.model_types import ENCODERS, save_encoder
from support.tiny import load_quietly, save_hf_bert


def tensors(folder):
    weights = find_model(folder).weights()
    return {name: weights.read(name) for name in weights.table}


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_first_berts_names_and_heads_beyond_the_class_load(tmp_path):
    save_hf_bert(tmp_path)
    expected = tensors(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    old = {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x for key, x in stored.items()}
    old["bert.embeddings.position_ids"] = torch.arange(80)[None]
    old["cls.predictions.decoder.weight"] = stored["bert.embeddings.word_embeddings.weight"].clone()
    save_file(old, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", architectures=["BertForMaskedLM"])
    torch.testing.assert_close(tensors(tmp_path), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["BertForMultipleChoice"]}, "BertForMultipleChoice"),
        ({"architectures": ["BertForQuestionAnswering"]}, "qa_outputs.weight is missing"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"problem_type": "regression"}, "several labels"),
        ({"is_decoder": True}, "is_decoder"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"id2label": {"0": "a", "2": "b"}}, "id2label"),
        ({"id2label": {"0": "a", "1": "b", "2": "c"}}, "classifier.weight has shape"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, change, named):
    save_hf_bert(tmp_path, "ForSequenceClassification")
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(MtnlgError, match=named):
        find_model(tmp_path).weights()


@pytest.mark.parametrize(("kind", "head"), [("roberta", "ForMaskedLM"), ("bert", "ForTokenClassification")])
def test_a_stored_pooler_that_the_class_lacks_is_left_out(tmp_path, kind, head):
    size = save_encoder(tmp_path / "source", kind, head).config.hidden_size
    pooler = {f"{kind}.pooler.dense.weight": torch.ones(size, size), f"{kind}.pooler.dense.bias": torch.ones(size)}
    save_file(load_file(path := tmp_path / "source/model.safetensors") | pooler, path)
    convert(tmp_path / "source", tmp_path / "back", to="hf")
    load_quietly(tmp_path / "back", f"AutoModel{head}")


def test_a_base_model_has_no_head_whatever_its_config_says(tmp_path):
    save_encoder(tmp_path, "mpnet", "Model")
    edit_json(tmp_path / "config.json", architectures=["MPNetForMaskedLM"])  # As in all-mpnet-base-v2.
    assert find_model(tmp_path).weights().config.tasks == ()


@pytest.mark.parametrize("change", [{"hidden_act": "relu"}, {"relative_attention_num_buckets": 64}], ids=str)
def test_a_field_that_transformers_only_partly_honours_is_refused(change):
    with pytest.raises(MtnlgError, match=next(iter(change))):
        from_fields({"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]} | change)


@pytest.mark.parametrize("kind", ENCODERS)
def test_absent_fields_mean_what_they_do_in_transformers(kind):
    assert from_fields({"model_type": kind}) == from_fields(transformers.AutoConfig.for_model(kind).to_dict())


def test_presets_have_the_published_sizes():
    with torch.device("meta"):
        base = transformers.BertForPreTraining(transformers.BertConfig())
    assert parameter_count(PRESETS["bert-base"]) == base.num_parameters()
    assert round(parameter_count(PRESETS["bert-large"]) / 1e6) == 336
    assert round(parameter_count(PRESETS["megatron-bert-3.9b"]) / 1e9, 1) == 3.9


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"family": "gpt", "relative_bias": True}, "does not take relative_bias"),
        ({"family": "bert", "window": 4}, "does not take window"),
        ({"family": "bert", "tasks": ["classify"]}, "labels"),
        ({"family": "bert", "pooler": None}, "need a pooler"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(fields, named):
    with pytest.raises(ValueError, match=named):
        ModelConfig(layers=1, hidden=8, heads=2, context=8, vocab=9, **fields)


def test_a_sentence_transformers_pooling_is_read_kept_and_written(tmp_path):
    folder = tmp_path / "source"
    save_hf_bert(folder, "Model")
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    ]
    (folder / "modules.json").write_text(json.dumps(modules), encoding="utf-8-sig")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 32}')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": true}')
    convert(folder, tmp_path / "split", tp=2)
    convert(tmp_path / "split", tmp_path / "back", to="hf")
    assert find_model(tmp_path / "back").config.pooling == Pooling(modes=("cls", "mean"), normalize=True, max_tokens=32)

    edit_json(folder / "1_Pooling/config.json", pooling_mode_median=True)
    with pytest.raises(MtnlgError, match="pooling_mode_median"):
        find_model(folder)
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "sentence_transformers.models.LSTM"}]))
    with pytest.raises(MtnlgError, match="LSTM"):
        find_model(folder)
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "sentence_bert_config.json", processing_kwargs={"text": {"add_special_tokens": False}})
    with pytest.raises(MtnlgError, match="add_special_tokens"):
        find_model(folder)


def test_an_exported_regression_says_that_it_is_one(tmp_path):
    save_hf_bert(tmp_path / "source", "ForSequenceClassification", num_labels=1)
    convert(tmp_path / "source", tmp_path / "back", to="hf")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "back").problem_type == "regression"
