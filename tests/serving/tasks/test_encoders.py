"""BERT through `LLM`, HTTP and gRPC, against transformers."""

import json
import socket
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

import grpc
import jsonschema
import numpy as np
import pytest
import torch
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import InferenceServerException

from mtnlg.errors import MtnlgError
from mtnlg_serve import LLM
from mtnlg_serve.tasks import texts as encoder_texts
from mtnlg_serve.tasks.registry import TASKS
from mtnlg_serve.v1 import service_pb2 as pb
from support import tiny
from support.berts import CONTEXT, LABELS, POOLED_TOKENS, Bert, assert_close
from support.servers import Server, tensors, wait_until

pytestmark = pytest.mark.slow
LONG = tiny.TEXT[:900]
CLS, SEP = 2, 3
TEXTS = ["café naïve", LONG, "", "The name 日本 is bound.", LONG[:150]]
SECONDS = [LONG, "a", "b", "It is a block.", LONG[200:]]
MASKED = ["🙂 the [MASK] of a [MASK].", "[MASK]"]
QUESTIONS = [
    {"context": context, "question": "What is it?"} for context in ("🙂 Café is a name.", LONG, tiny.TEXT[3000:5000])
]
BODIES = {
    "classify": {"texts": TEXTS, "second_texts": SECONDS, "truncate": True},
    "fill-mask": {"texts": MASKED, "top_k": 3},
    "answer": QUESTIONS[1],
    "answers": {"questions": QUESTIONS},
    "embeddings": {"input": TEXTS, "truncate": True},
    "tokenize": {"texts": TEXTS},
    "detokenize": {"token_ids": [[7, 8], []]},
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return Bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def llm(bert):
    with LLM(bert.folder, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def reader(bert):
    with Server(bert.folder, "--tp", 2, "--step-tokens", 200, "--max-sequences", 4, "--max-queue", 12) as running:
        yield running
        assert not running.complaints()


def ask(server, route, **changes):
    return server.http.post(f"/v1/{route}", json=BODIES[route] | changes).raise_for_status().json()


def check_replies(bert, replies):
    results, expected = replies["classify"]["results"], bert.logits(TEXTS, SECONDS)
    assert_close([each["logits"] for each in results], expected)
    assert_close([each["probabilities"] for each in results], torch.tensor(expected).softmax(-1))
    assert [each["label"] for each in results] == [LABELS[index] for index in expected.argmax(1)]
    assert [each["score"] for each in results] == [max(each["probabilities"]) for each in results]
    lengths = map(len, bert.tokenizer(TEXTS, SECONDS).input_ids)
    assert [each["dropped_tokens"] for each in results] == [max(length - CONTEXT, 0) for length in lengths]

    for text, result in zip(MASKED, replies["fill-mask"]["results"], strict=True):
        for mask, logprobs in zip(result["masks"], bert.masks(text), strict=True):
            best, ids = logprobs.topk(3)
            assert text[mask["start"] : mask["end"]] == "[MASK]"
            assert [each["token_id"] for each in mask["candidates"]] == ids.tolist()
            assert [each["token"] for each in mask["candidates"]] == bert.tokenizer.convert_ids_to_tokens(ids)
            assert_close(np.log([each["probability"] for each in mask["candidates"]]), best)

    assert replies["answers"]["answers"] == [bert.answer(**each) for each in QUESTIONS]
    assert replies["answer"] == replies["answers"]["answers"][1]
    assert_close(replies["embeddings"], [bert.embedding(text) for text in TEXTS])


def check_llm(bert, llm):
    replies = {
        "classify": llm.classify(**BODIES["classify"]),
        "fill-mask": llm.fill_mask(**BODIES["fill-mask"]),
        "answer": llm.answer(**BODIES["answer"]),
        "answers": llm.answers(QUESTIONS),
    }
    embeddings = llm.embed(TEXTS, truncate=True)
    check_replies(bert, {name: reply.model_dump() for name, reply in replies.items()} | {"embeddings": embeddings})


def test_one_rank_matches_transformers_in_rounds_of_any_size(bert, llm, monkeypatch):
    threads = torch.get_num_threads()
    check_llm(bert, llm)
    assert llm.tokenize(TEXTS).token_ids == bert.tokenizer(TEXTS).input_ids
    assert torch.get_num_threads() == threads
    monkeypatch.setattr(encoder_texts, "ROUND_TOKENS", 50)
    check_llm(bert, llm)


def test_two_stages_match_transformers(bert):
    with LLM(bert.folder, pp=2, step_tokens=CONTEXT) as staged:
        check_llm(bert, staged)


def test_two_ranks_match_transformers_while_all_heads_share_steps(bert, reader):
    with ThreadPoolExecutor(len(BODIES)) as pool:
        rounds = [{route: pool.submit(ask, reader, route) for route in BODIES} for _ in range(4)]
    for futures in rounds:
        replies = {route: future.result() for route, future in futures.items()}
        check_replies(bert, replies | {"embeddings": [each["embedding"] for each in replies["embeddings"]["data"]]})


def test_one_step_can_serve_every_head(llm):
    bodies = [
        ("fill-mask", {"texts": ["[MASK] a"], "top_k": 1}),
        ("classify", {"texts": ["a", "b c"]}),
        ("fill-mask", {"texts": ["a [MASK] [MASK]"], "top_k": 4}),
        ("answer", {"context": "a b", "question": "c"}),
        ("embeddings", {"input": ["a b", "c"]}),
    ]
    requests = [next(TASKS[name].run(llm._input_processor, TASKS[name].read(body)))[0] for name, body in bodies]
    assert sum(len(request.prompt) for request in requests) < CONTEXT
    for request, chunk in zip(requests, llm._run(requests), strict=True):
        together, alone = (np.frombuffer(b64decode(x.values), np.float32) for x in (chunk, *llm._run([request])))
        assert_close(together, alone)


def test_grpc_matches_transformers(bert, reader):
    def call(method, request):
        options = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
        return MessageToDict(method(request), **options)

    stub = reader.grpc
    embedded = stub.Embed(pb.EmbedRequest(texts=TEXTS))
    replies = {
        "classify": call(stub.Classify, pb.ClassifyRequest(**BODIES["classify"])),
        "fill-mask": call(stub.FillMask, pb.FillMaskRequest(**BODIES["fill-mask"])),
        "answer": call(stub.Answer, pb.AnswerRequest(**BODIES["answer"])),
        "answers": call(stub.Answers, pb.AnswersRequest(questions=QUESTIONS)),
        "embeddings": [each.embedding for each in embedded.results],
    }
    check_replies(bert, replies)
    ids = bert.tokenizer("a name").input_ids
    by_ids = stub.Embed(pb.EmbedRequest(token_ids=[{"ids": ids}], dimensions=9))
    assert_close(by_ids.results[0].embedding, bert.embedding("a name", 9))
    assert by_ids.usage.prompt_tokens == len(ids)
    info = stub.ModelInfo(pb.ModelInfoRequest())
    assert (set(info.tasks), info.labels) == (set(BODIES), LABELS)


def test_openais_client_gets_embeddings_in_every_form(bert, reader):
    texts, create = ["café naïve", "a block"], reader.openai.embeddings.create
    ids, expected = bert.tokenizer(texts).input_ids, [bert.embedding(text) for text in texts]
    for given, count in ((texts, 2), (texts[0], 1), (ids, 2), (ids[0], 1)):
        for options in (
            {},
            {"encoding_format": "float", "user": "me", "extra_body": {"metadata": {"a": "b"}}},
        ):  # By default, the client asks for base64.
            reply = create(input=given, model="tiny", **options)
            type(reply).model_validate(reply.model_dump())
            assert_close([each.embedding for each in reply.data], expected[:count])
            assert (reply.model, [each.index for each in reply.data]) == ("tiny", list(range(count)))
            assert reply.usage.total_tokens == sum(map(len, ids[:count]))
    assert_close(create(input=texts[0], model="tiny", dimensions=7).data[0].embedding, bert.embedding(texts[0], 7))
    whole = bert.tokenizer(LONG).input_ids
    (cut,) = create(input=whole, model="tiny", extra_body={"truncate": True}).data
    assert_close(cut.embedding, bert.embedding(LONG))
    assert cut.dropped_tokens == len(whole) - POOLED_TOKENS
    vllm = {"truncate_prompt_tokens": -1, "add_special_tokens": True, "priority": 0, "normalize": True}
    assert create(input=whole, model="tiny", extra_body=vllm).data == [cut]
    for field, value in (("normalize", False), ("add_special_tokens", False), ("truncate_prompt_tokens", 5)):
        assert reader.http.post("/v1/embeddings", json={"input": "a", field: value}).json()["error"]["param"] == field


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        ("classify", {"texts": ["a", LONG]}, "texts", "number 1 has"),
        ("classify", {"texts": ["a"], "second_texts": [LONG]}, "texts", "set truncate"),
        ("classify", {"texts": ["a"], "second_texts": ["a", "b"]}, "second_texts", "one for each"),
        ("classify", {"texts": []}, "texts", "at least 1"),
        ("classify", {"texts": ["a"] * 2049}, "texts", "Split it"),
        ("classify", {"texts": [1] * 20_000}, "texts", "texts.0: Input should be a valid string."),
        ("classify", {"texts": ["a"], "second_texts": [" " * 1_000_001]}, "second_texts", "1,000,001 characters"),
        ("answers", {"questions": [dict.fromkeys(map(str, range(20_000)))]}, None, "20,002 errors"),
        ("classify", {"texts": ["\ud800"]}, "texts", ""),
        ("fill-mask", {"texts": ["[MASK]", "a"]}, "texts", "number 1 has no [MASK]"),
        ("fill-mask", {"texts": ["[MASK]" + LONG]}, "texts", "Shorten it"),
        ("fill-mask", {"texts": ["[MASK]" * 70] * 40, "top_k": 100}, "top_k", "candidates"),
        ("answer", {"context": "a", "question": LONG}, "question", "Shorten it"),
        ("answer", {"context": "\u200b", "question": "a"}, "context", "no words"),
        ("answer", {"context": "a", "question": "a", "max_tokens": 32}, "max_tokens", "Leave it out"),
        ("answer", QUESTIONS[0] | {"examples": [QUESTIONS[0] | {"answer": "a"}]}, "examples", "Leave them out"),
        ("answers", {"questions": [QUESTIONS[0], {"context": "a", "question": LONG}]}, "questions", "number 1"),
        ("embeddings", {"input": "a " * POOLED_TOKENS, "truncate": False}, "input", f"length is {POOLED_TOKENS}"),
        ("embeddings", {"input": [CLS, 401, SEP]}, "input", "no token 401"),
        ("embeddings", {"input": [[CLS, SEP], [CLS, -1, SEP]]}, "input", "no token -1"),
        *(
            ("embeddings", {"input": foreign}, "input", "check_embedding_ctx_length=False")
            for foreign in ([[15339, 1917]], [[CLS, SEP], [CLS, 9]], [9, SEP], [CLS])
        ),
        ("embeddings", {"input": "a", "dimension": 3}, "dimension", "Did you mean 'dimensions'"),
        ("embeddings", {"input": "a" * 200_000}, "input", "no end of a word"),
        ("answer", {"context": "a " + "a" * 200_000, "question": "a"}, "context", "no end of a word"),
        ("rerank", {"query": "a", "documents": ["b"]}, None, "3 labels"),
        *(("embeddings", {"input": bad}, "input", "expected") for bad in ([], [[]], ["a", [1]], [True], 5)),
        ("embeddings", {"input": "a", "dimensions": 193}, "dimensions", "have 192"),
        ("completions", {"prompt": "a"}, None, "is an encoder"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}]}, None, "is an encoder"),
        ("summarize", {}, None, "is an encoder"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_gets_a_400_that_says_why(reader, route, body, param, words):
    response = reader.http.post(f"/v1/{route}", content=json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_generating_is_refused_on_every_protocol(reader, llm):
    assert "is an encoder" in reader.http.post("/v2/models/tiny/generate", json={"text_input": "a"}).json()["error"]
    with pytest.raises(InferenceServerException, match="is an encoder"):
        reader.triton.infer("tiny", tensors(text_input="a"))
    with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*is an encoder"):
        reader.grpc.Generate(pb.GenerateRequest(prompt="a"))
    for attempt in (lambda: llm.generate("a"), lambda: llm.score("a", ["b"]), lambda: llm.choose("a", ["b"])):
        with pytest.raises(MtnlgError, match=r"is an encoder.*serves classify"):
            attempt()


def test_a_decoder_refuses_the_tasks_of_encoders(gpt2):
    with LLM(gpt2.folder, threads=1) as decoder:
        for method in (decoder.classify, decoder.fill_mask, decoder.embed, decoder.answers):
            with pytest.raises(MtnlgError, match="is a decoder"):
                method("a")


@pytest.mark.parametrize(
    "flag",
    [{"speculate": True}, {"draft_model": "x"}, {"overlap": True}, {"cache_tokens": 99}, {"prefix_cache": True}],
    ids=str,
)
def test_a_decoders_flag_is_refused(bert, flag):
    with pytest.raises(MtnlgError, match=f"is an encoder.*Drop --{next(iter(flag)).replace('_', '-')}"):
        LLM(bert.folder, **flag)


def test_a_step_must_hold_the_context_and_a_draft_must_be_a_decoder(bert, gpt2):
    with pytest.raises(MtnlgError, match="Raise --step-tokens to 80"):
        LLM(bert.folder, step_tokens=CONTEXT - 1)
    with pytest.raises(MtnlgError, match="cannot propose tokens"):
        LLM(gpt2.folder, draft_model=bert.folder)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("distilbert", {"num_labels": 3, "problem_type": "multi_label_classification"}),
        ("megatron-bert", {"num_labels": 1}),
    ],
)
def test_several_labels_a_regression_and_the_default_pooling(bert, tmp_path, kind, fields):
    model, inputs = tiny.save_hf_bert(tmp_path, "ForSequenceClassification", kind, **fields), bert.inputs("a", "b c")
    if kind == "distilbert":
        del inputs["token_type_ids"]
    with LLM(tmp_path, threads=1) as llm, torch.no_grad():
        (result,), (logits,) = llm.classify("a", "b c").results, model(**inputs).logits
        assert_close(result.probabilities, logits.sigmoid() if len(logits) > 1 else [])
        assert_close(result.score, logits.sigmoid().max() if len(logits) > 1 else logits[0])
        ids = inputs["input_ids"]
        assert_close(llm.embed(ids.numpy()), model.base_model(ids).last_hidden_state.mean(1))
        assert len(llm.embed(["a"] * 2049)) == 2049
        with pytest.raises(MtnlgError, match=r"no span head.*serves classify, (rerank, )?embeddings"):
            llm.answer("a", "b")
        with pytest.raises(MtnlgError, match="no mask head"):
            llm.fill_mask("[MASK]")


def test_damaged_weights_give_an_error(tmp_path):
    model = tiny.save_hf_bert(tmp_path, "ForMaskedLM")
    model.cls.predictions.transform.dense.bias.data[0] = torch.nan
    model.save_pretrained(tmp_path)
    with LLM(tmp_path, threads=1) as llm, pytest.raises(MtnlgError, match="not finite"):
        llm.fill_mask("[MASK]")


def test_the_document_lists_what_the_model_serves_and_is_true(reader):
    document = reader.http.get("/openapi.json").json()
    posts = {path: methods["post"] for path, methods in document["paths"].items() if "post" in methods}
    assert set(posts) == {f"/v1/{route}" for route in BODIES}
    for route, body in BODIES.items():
        operation = posts[f"/v1/{route}"]
        for part, value in ((operation["requestBody"], body), (operation["responses"]["200"], ask(reader, route))):
            schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
            jsonschema.Draft202012Validator(schema).validate(value)


def test_a_small_call_overtakes_a_big_one_and_a_client_that_leaves_ends_its_work(reader):
    passage, count = tiny.TEXT[:8000], 1000
    body = json.dumps({"questions": [{"context": passage, "question": "a"}] * count}).encode()
    left = 'mtnlg_requests_total{protocol="http",route="/v1/answers",status="499"}'
    before = reader.metrics()["mtnlg_prompt_tokens_total"]
    with socket.create_connection(("127.0.0.1", reader.port)) as client:
        client.sendall(b"POST /v1/answers HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        wait_until(lambda: reader.metrics()["mtnlg_choices_running"])
        assert ask(reader, "classify")["labels"] == LABELS
    wait_until(lambda: reader.metrics()[left])
    reader.wait_until_empty()
    assert 0 < reader.metrics()["mtnlg_prompt_tokens_total"] - before < count * len(passage.split())
