"""Folders that sentence-transformers saves give its vectors and scores, also after a checkpoint and an export."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg_convert.conversion import convert
from mtnlg_serve import LLM
from support.stand_in_hub import NAME, running
from support.tiny import TEXT, save_hf_bert

TEXTS = ["The Name [MASK] IS bound", "", TEXT[2000:2600]]
FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "weightedmean": "weightedmean_tokens"}


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def cased_bert(factory, head, **fields):
    save_hf_bert(folder := factory.mktemp("bert"), head, **fields)
    transformers.BertTokenizer.from_pretrained(folder, do_lower_case=False).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return cased_bert(tmp_path_factory, "Model", num_hidden_layers=1)


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return cased_bert(tmp_path_factory, "ForSequenceClassification", num_hidden_layers=1, num_labels=1)


@pytest.mark.hub
@pytest.mark.slow
def test_the_published_mpnet_gives_the_librarys_vectors():
    name, texts = "sentence-transformers/all-mpnet-base-v2", ["How do I keep bread <mask>?", TEXT[2000:2600]]
    with LLM(name) as llm:
        np.testing.assert_allclose(llm.embed(texts), SentenceTransformer(name, device="cpu").encode(texts), atol=1e-5)


def through_a_checkpoint(folder):
    convert(folder, folder.with_name("checkpoint"))
    convert(folder.with_name("checkpoint"), folder.with_name("export"), to="hf")
    return folder.with_name("checkpoint"), folder.with_name("export")


def load(cls, folder):
    return cls(str(folder), device="cpu", local_files_only=True)


def to_old_layout(folder, modes):
    """With flags for the pooling modes, and the transformers model in a folder of its own."""
    if len(modes) == 1 and modes[0] in FLAGS:
        flags = {f"pooling_mode_{flag}": mode in modes for mode, flag in FLAGS.items()}
        (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 48} | flags))
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = f"sentence_transformers.models.{module['type'].rpartition('.')[2]}"
    (folder / "modules.json").write_text(json.dumps([modules[0] | {"path": "0_Transformer"}, *modules[1:]]))
    (folder / "0_Transformer").mkdir()
    for path in folder.iterdir():
        if path.is_file() and path.name not in ("modules.json", "config_sentence_transformers.json"):
            shutil.move(path, folder / "0_Transformer")


@pytest.mark.slow
@settings(max_examples=15)
@given(random=st.randoms(use_true_random=True))
def test_any_saved_settings_give_the_librarys_vectors(bert, random):
    def maybe(value, otherwise=None):
        return random.choice([value, otherwise])

    modes = random.sample(Pooling.POOLING_MODES, random.choice([1, 1, 3]))
    modules = [Transformer(str(bert), max_seq_length=maybe(30)), Pooling(48, modes, maybe(True, False))]
    torch.manual_seed(0)
    modules += maybe([Dense(48 * len(modes), 40), Dense(40, 24, False, maybe(torch.nn.Sigmoid()))], [])
    model = SentenceTransformer(
        modules=modules + maybe([Normalize()], []),
        prompts={"query": "Find it: ", "other": "in"},
        default_prompt_name=maybe("other"),
        truncate_dim=maybe(20),
        device="cpu",
    )
    with tempfile.TemporaryDirectory() as temporary:
        model.save(str(folder := Path(temporary, "model")), create_model_card=False)
        edit(folder / "tokenizer_config.json", truncation_side=maybe("left", "right"))
        limits = [{}, {"max_seq_length": 24}, {"tokenizer_args": {"model_max_length": 18}, "max_seq_length": 24}]
        limit = random.choice([*limits, {"processing_kwargs": {"text": {"max_length": 21}}}])
        edit(folder / "sentence_bert_config.json", do_lower_case=maybe(True, False), **limit)
        if maybe(True):
            to_old_layout(folder, modes)
        checkpoint, export = through_a_checkpoint(folder)
        name = maybe("query")
        with LLM(checkpoint, threads=1) as llm:
            ours = llm.embed(TEXTS, prompt_name=name)
        for each in (folder, export):
            np.testing.assert_allclose(ours, load(SentenceTransformer, each).encode(TEXTS, prompt_name=name), atol=2e-4)


@pytest.mark.parametrize("stored", ["current", "sentence_transformers", "sbert_ce_default_activation_function"])
@pytest.mark.parametrize("activation", [torch.nn.Identity, torch.nn.Sigmoid])
def test_a_cross_encoder_gives_the_librarys_scores(scorer, tmp_path, stored, activation):
    folder, name = tmp_path / "model", f"{activation.__module__}.{activation.__name__}"
    if stored == "current":
        options = {"prompts": {"query": "is it "}, "default_prompt_name": "query", "max_length": 25}
        CrossEncoder(str(scorer), activation_fn=activation(), **options).save(str(folder), create_model_card=False)
    else:
        shutil.copytree(scorer, folder)
        edit(folder / "config.json", **{stored: name if stored.startswith("sbert") else {"activation_fn": name}})
    checkpoint, export = through_a_checkpoint(folder)
    pairs = [(TEXTS[0], TEXTS[2]), ("a b", "c")]
    with LLM(checkpoint, threads=1) as llm:
        ours = [result.score for result in llm.classify(*zip(*pairs, strict=True)).results]
        ranked = [llm.rerank(query, [document]).results[0].relevance_score for query, document in pairs]
    np.testing.assert_allclose(ranked, ours, atol=1e-5)
    for each in (folder, export):
        np.testing.assert_allclose(ours, load(CrossEncoder, each).predict(pairs), atol=1e-4)


def test_an_old_layout_comes_whole_from_the_hub(bert, tmp_path, monkeypatch):
    modules = [Transformer(str(bert), max_seq_length=30), Pooling(48, "max"), Dense(48, 9)]
    model = SentenceTransformer(modules=modules, truncate_dim=7, device="cpu")
    model.save(str(folder := tmp_path / "model"), create_model_card=False)
    to_old_layout(folder, ["max"])
    with running(monkeypatch, tmp_path / "cache", mirror=True) as hub:
        hub.push(folder)
        source = find_model(NAME)
    assert torch.equal(source.weights().read("head.dense.0.weight"), modules[2].linear.weight)
    pooling = source.config.pooling
    assert (pooling.modes, pooling.max_tokens, pooling.dimensions) == (("max",), 30, 7)
    edit(folder / "config_sentence_transformers.json", default_prompt_name="absent")
    with pytest.raises(MtnlgError, match="default prompt 'absent'"):
        find_model(folder)
