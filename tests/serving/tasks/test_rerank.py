"""Ranking over HTTP, gRPC and `LLM`, against sentence-transformers."""

import json

import grpc
import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder

from mtnlg.loader import find_model
from mtnlg_serve import LLM
from mtnlg_serve.v1 import service_pb2 as pb
from support import tiny
from support.servers import Server

pytestmark = pytest.mark.slow
QUERY = "What is a block?"
DOCUMENTS = ["A block is code.", tiny.TEXT[:900], "", "café 日本 [SEP] <b>", tiny.TEXT[2000:2200]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.save_hf_bert(folder := tmp_path_factory.mktemp("ranker"), "ForSequenceClassification", num_labels=1)
    return folder


@pytest.fixture(scope="module")
def library(folder):
    return CrossEncoder(str(folder), device="cpu", local_files_only=True)


@pytest.fixture(scope="module")
def ranker(folder):
    with Server(folder, "--threads", 1) as running:
        yield running
        assert not running.complaints()


def rank(server, path="/v1/rerank", **fields):
    return server.http.post(path, json={"query": QUERY, "documents": DOCUMENTS} | fields).raise_for_status().json()


def check(results, library, query=QUERY, documents=DOCUMENTS):
    expected = library.rank(query, documents)
    assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
    scores = [each["relevance_score"] for each in results]
    np.testing.assert_allclose(scores, [each["score"] for each in expected], atol=1e-4)


@pytest.mark.parametrize("query", [QUERY, tiny.TEXT[4000:4500], tiny.TEXT[4000:6000]], ids=len)
def test_the_order_and_the_scores_are_the_librarys_however_long_the_pair(ranker, library, query):
    check(rank(ranker, query=query)["results"], library, query)


def test_grpc_and_llm_rank_alike(ranker, folder, library):
    response = ranker.grpc.Rerank(pb.RerankRequest(query=QUERY, documents=DOCUMENTS))
    check([{"index": x.index, "relevance_score": x.relevance_score} for x in response.results], library)
    assert [x.document.text for x in response.results] == [DOCUMENTS[x.index] for x in response.results]
    request = pb.RerankRequest(query=QUERY, documents=DOCUMENTS, top_n=1, return_documents=False)
    (best,) = ranker.grpc.Rerank(request).results
    assert (best.index, best.HasField("document")) == (response.results[0].index, False)
    with pytest.raises(grpc.RpcError, match="number 1 has"):
        ranker.grpc.Rerank(pb.RerankRequest(query=QUERY, documents=DOCUMENTS, truncate=False))
    with LLM(folder, threads=1) as llm:
        check(llm.rerank(QUERY, tuple(DOCUMENTS)).model_dump()["results"], library)
        assert llm.tasks == ranker.http.get("/v1/models/tiny").json()["tasks"]
        assert {"rerank", "classify"} < set(llm.tasks)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_what_stock_clients_send_is_taken_at_their_paths(ranker, path):
    everything = rank(ranker)["results"]
    assert [each["document"]["text"] for each in everything] == [DOCUMENTS[each["index"]] for each in everything]
    documents = [{"text": text, "title": "not read"} for text in DOCUMENTS]
    fields = {"model": "tiny", "rank_fields": ["text"], "max_chunks_per_doc": None, "max_tokens_per_doc": 4096}
    fields |= {"return_embeddings": False, "use_activation": True, "request_id": "a"}
    reply = rank(ranker, path, documents=documents, top_n=2, priority=0, **fields)
    assert (reply["results"], reply["model"], bool(reply["id"])) == (everything[:2], "tiny", True)
    assert not any("document" in each for each in rank(ranker, path, return_documents=False, top_n=99)["results"])
    assert rank(ranker, path, documents=[])["results"] == []


def test_the_request_can_cut_more_than_the_model_does(ranker, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    query, document = "a b c d e f", "g h i j k l m n"
    assert len(tokenizer(query, document).input_ids) == 17
    for fields, same_as, dropped in (
        ({"max_tokens_per_doc": 3, "max_tokens_per_query": 2, "truncate": False}, ("a b", "g h i"), 9),
        ({"truncate_prompt_tokens": 9}, ("a b c", "g h i"), 8),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, ("d e f", "l m n"), 8),
    ):
        reply = rank(ranker, query=query, documents=[document], **fields)
        (cut,), (short,) = reply["results"], rank(ranker, query=same_as[0], documents=[same_as[1]])["results"]
        assert (cut["relevance_score"], cut["dropped_tokens"]) == (short["relevance_score"], dropped)
        assert reply["usage"]["total_tokens"] == 17 - dropped


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"documents": ["a", {"title": "b"}]}, "documents", "number 1 has no text"),
        ({"documents": ["a"] * 2049}, "documents", "Split it"),
        ({"documents": ["\ud800"]}, "documents", "surrogate"),
        ({"truncate": False}, "documents", "number 1 has"),
        ({"query": "a " * 500_001}, "query", "1,000,002 characters"),
        ({"rank_fields": ["title"]}, "rank_fields", "'text'"),
        ({"truncate_prompt_tokens": 2}, "documents", "cannot hold"),
        ({"topn": 1}, "topn", "Did you mean 'top_n'"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_says_why(ranker, fields, param, words):
    response = ranker.http.post("/v1/rerank", content=json.dumps({"query": QUERY, "documents": DOCUMENTS} | fields))
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


@pytest.mark.hub
def test_a_real_cross_encoder_gives_the_librarys_scores():
    folder = find_model("cross-encoder/ms-marco-MiniLM-L6-v2").folder
    library = CrossEncoder(str(folder), device="cpu", local_files_only=True)
    documents = ["Paris is in France.", "Berlin has 3.5 million people.", tiny.TEXT[:5000], ""]
    with Server(folder, "--threads", 1) as server:
        for query in ("How many live in Berlin?", tiny.TEXT[5000:8000]):
            results = rank(server, query=query, documents=documents)["results"]
            check(results, library, query, documents)
            assert any(each["dropped_tokens"] for each in results)
