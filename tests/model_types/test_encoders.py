"""Every type of encoder, and decoders that give embeddings, against transformers: on each back end, and converted."""

import pytest
import torch
from safetensors.torch import load_file

from mtnlg.huggingface.families.registry import FAMILIES
from mtnlg.loader import find_model
from mtnlg.model.attention import BidirectionalBatch
from mtnlg.model.linear import ModelContext
from mtnlg.model.relative_bias import bias_by_distance, bias_matrix
from mtnlg.model.transformer import Model
from mtnlg_convert.conversion import convert
from mtnlg_serve.backends.base import RankInfo
from support.model_types import ENCODERS, save_encoder
from support.served_logits import TEXTS, servable, serve
from support.tiny import load_quietly

LABELS = {"id2label": {0: "low", 1: "middle", 2: "high"}}
HEADS = {
    "Model": {},
    "ForMaskedLM": {},
    "ForQuestionAnswering": {"layer_norm_eps": 0.1},
    "ForSequenceClassification": LABELS,
    "ForTokenClassification": LABELS,
}
CASES = [
    *((name, head, fields) for name in ENCODERS for head, fields in HEADS.items()),
    ("bert", "ForPreTraining", {}),
    ("bert", "ForMaskedLM", {"tie_word_embeddings": False, "hidden_act": "gelu_new"}),
    ("megatron-bert", "ForPreTraining", {}),
    ("megatron-bert", "ForSequenceClassification", {"num_labels": 1}),
    ("roberta", "ForMaskedLM", {"tie_word_embeddings": False, "pad_token_id": 0}),
    ("mpnet", "ForMaskedLM", {"tie_word_embeddings": False}),
]
SERVED = [
    (name, backend)
    for backend in ("torch", "cpu", "cuda", "onnxruntime")
    for name in ("roberta", "xlm-roberta", "mpnet", "qwen3-embedding")
] + [("phi3-embedding", "cpu")]  # With longrope, each chunk must know its whole text's length.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter.


def segments_of(text, count):
    return (torch.arange(len(text)) >= len(text) // 2).long() * (count > 1)


@torch.no_grad()
def ours(folder):
    source = find_model(folder)
    model = Model(ModelContext(source.config)).load(source.weights())
    segments = torch.cat([segments_of(text, source.config.segments) for text in TEXTS])
    batch, head = BidirectionalBatch(list(map(len, TEXTS)), segments), model.head
    states = model(torch.tensor([token for text in TEXTS for token in text]), batch)
    readers = {
        "mask": lambda: head.mask_logits(states),
        "pair": lambda: head.pair(head.pooled(states[batch.first_rows])),
        "span": lambda: head.span(states),
        "classify": lambda: head.classify(head.pooled(states[batch.first_rows])),
        "tag": lambda: head.tag(states),
    }
    return {task: readers[task]() for task in source.config.tasks} or {"states": states}


@torch.no_grad()
def theirs(model):
    def outputs(text):
        count = getattr(model.config, "type_vocab_size", 0)
        out = model(torch.tensor([text]), **({"token_type_ids": segments_of(text, count)[None]} if count else {}))
        if "prediction_logits" in out:
            return {"mask": out.prediction_logits[0], "pair": out.seq_relationship_logits}
        if "start_logits" in out:
            return {"span": torch.cat([out.start_logits, out.end_logits]).T}
        if "logits" in out and out.logits.ndim == 3:
            return {"mask" if type(model).__name__.endswith("LM") else "tag": out.logits[0]}
        return {"classify": out.logits} if "logits" in out else {"states": out.last_hidden_state[0]}

    each = list(map(outputs, TEXTS))
    return {task: torch.cat([found[task] for found in each]) for task in each[0]}


def test_the_table_has_every_type():
    assert set(ENCODERS) == {kind for kind, family in FAMILIES.items() if family.constants["family"] == "bert"}


@pytest.mark.parametrize(("name", "head", "fields"), CASES, ids=str)
def test_each_head_matches_and_survives_resharding_and_a_quiet_export(tmp_path, name, head, fields):
    model = save_encoder(tmp_path / "source", name, head, **fields)
    expected = theirs(model)
    torch.testing.assert_close(ours(tmp_path / "source"), expected, atol=1e-4, rtol=0)

    convert(tmp_path / "source", tmp_path / "split", tp=2, pp=2)
    convert(tmp_path / "split", tmp_path / "back", to="hf")
    back = load_quietly(tmp_path / "back", type(model).__name__, attn_implementation="eager")
    assert back.config.architectures == [type(model).__name__] and back.config.id2label == model.config.id2label
    torch.testing.assert_close(theirs(back), expected, atol=1e-6, rtol=0)


def test_mpnets_buckets_are_transformers_at_every_distance(saved):
    folder, model = saved("mpnet")
    weight = load_file(folder / "model.safetensors")["mpnet.encoder.relative_attention_bias.weight"]
    expected = model.mpnet.encoder.compute_position_bias(torch.empty(1, 300))
    assert bias_matrix(bias_by_distance(weight, 512), 300).equal(expected)


def assert_served_like_transformers(model, ranks):
    if hasattr(model, "classifier"):
        expected = theirs(model)["tag"]
    else:
        states = [model(torch.tensor([text])).last_hidden_state[0] for text in TEXTS]
        expected = torch.stack([torch.cat([each.mean(0), each[-1]]) for each in states])
    for values in ranks:
        torch.testing.assert_close(values.view(expected.shape), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), SERVED)
def test_one_rank_serves_the_outputs_of_transformers(saved, tmp_path, name, backend):
    folder, model = saved(name)
    assert_served_like_transformers(model, [serve(servable(folder, backend, 1, tmp_path), backend, RankInfo())])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), SERVED)
def test_two_uneven_ranks_serve_the_outputs_of_transformers(saved, on_two_ranks, name, backend):
    assert_served_like_transformers(saved(name)[1], on_two_ranks(name, backend))
